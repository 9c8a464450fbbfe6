"""The starting model's scores, for losses such as DPO. Taken once, so no second model is held."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from orpo_exp.console import say
from orpo_exp.data.stream import Stream, Subset, whole
from orpo_exp.evaluation.scores import score_subset, sums
from orpo_exp.parallel import hosts
from orpo_exp.storage.memo import NO_MEMO, Memo
from orpo_exp.storage.paths import replacing
from orpo_exp.storage.run_folder import REFERENCE_FILE, RunFolder
from orpo_exp.training.layout import Layout
from orpo_exp.types import Weights


class Reference(NamedTuple):
    """Each is [a corpus's examples, 2]: both answers' summed log-probabilities, or NaN."""

    train: np.ndarray
    held_out: np.ndarray


def reference_scores(
    folder: RunFolder,
    stream: Stream,
    total_steps: int,
    held_out: Subset,
    load: Callable[[], tuple[Layout, Weights]],
    memo: Memo,
) -> Reference:
    """Scores what the run will meet and the folder lacks. `load` gives the reference model."""
    trained = Subset(stream.subset.corpus, np.sort(stream.met(total_steps)))
    with hosts.together("reference read"):  # All have read before process 0 writes.
        known = _stored(folder) or Reference(
            *(np.full((len(s.corpus), 2), np.nan, np.float32) for s in (trained, held_out))
        )
    stored = [scores.copy() for scores in known]
    shared = memo.of("reference", whole(trained.corpus).digest)
    if earlier := shared.read():  # Another seed meets other pairs, so each trial adds its own.
        np.copyto(known.train, np.array(earlier, np.float32), where=np.isnan(known.train))
    start = None
    for scores, subset in zip(known, (trained, held_out), strict=True):
        missing = Subset(subset.corpus, subset.places[np.isnan(scores[subset.places, 0])])
        if len(missing):
            if subset is trained:
                say(f"Scoring {len(missing):,} pairs with the reference model.")
            start = start or load()
            own = NO_MEMO if subset is trained else memo  # Step 0 scores the held-out ones too.
            scores[missing.places] = sums(score_subset(*start, missing, "Reference", own))
            if subset is trained:
                shared.write(scores.tolist())
    if not all(np.array_equal(*both, equal_nan=True) for both in zip(known, stored, strict=True)):
        folder.write(REFERENCE_FILE, lambda file: _store(known, file))
    return known


def _store(reference: Reference, file: Path) -> None:
    with replacing(file, "wb") as stream:
        stream.write(save(reference._asdict()))


def _stored(folder: RunFolder) -> Reference | None:
    try:
        stored = load((folder.path / REFERENCE_FILE).read_bytes())
    except (FileNotFoundError, SafetensorError):
        return None
    return Reference(**{name: values.copy() for name, values in stored.items()})
