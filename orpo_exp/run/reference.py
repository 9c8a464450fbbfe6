"""The starting model's scores, for losses such as DPO. Taken once, so no second model is held."""

from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from orpo_exp import hosts
from orpo_exp.console import say
from orpo_exp.data.stream import Stream, Subset
from orpo_exp.folder import REFERENCE_FILE, RunFolder
from orpo_exp.layouts import Layout
from orpo_exp.paths import replacing
from orpo_exp.run.evaluate import score_all, sums
from orpo_exp.run.inputs import Inputs
from orpo_exp.state import Weights, first_weights


class Reference(NamedTuple):
    """Each is [a corpus's examples, 2]: both answers' summed log-probabilities, or NaN."""

    train: np.ndarray
    held_out: np.ndarray


def reference_scores(
    folder: RunFolder,
    inputs: Inputs,
    layout: Layout,
    stream: Stream,
    total_steps: int,
    start: Weights | None,
) -> Reference:
    """Scores what the run will meet and the folder lacks. `start` saves loading those weights."""
    steps = range(1, min(total_steps, stream.steps_per_epoch) + 1)
    trained = Subset(inputs.corpus, np.concatenate([stream.places(step) for step in steps]))
    with hosts.together():  # All have read before process 0 writes.
        known = _stored(folder) or Reference(
            *(np.full((len(s.corpus), 2), np.nan, np.float32) for s in (trained, inputs.held_out))
        )
    is_changed = False
    for scores, subset in zip(known, (trained, inputs.held_out), strict=True):
        missing = Subset(subset.corpus, subset.places[np.isnan(scores[subset.places, 0])])
        if len(missing):
            say(f"Scoring {len(missing):,} pairs with the reference model.")
            start = start or first_weights(inputs.model, layout.architecture, layout.mesh)
            found = score_all(layout, start, len(missing), missing.examples, "Reference")
            scores[missing.places], is_changed = sums(found), True
    if is_changed and hosts.is_main():
        with replacing(folder.path / REFERENCE_FILE, "wb") as file:
            file.write(save(known._asdict()))
    return known


def _stored(folder: RunFolder) -> Reference | None:
    try:
        stored = load((folder.path / REFERENCE_FILE).read_bytes())
    except (FileNotFoundError, SafetensorError):
        return None
    return Reference(**{name: values.copy() for name, values in stored.items()})
