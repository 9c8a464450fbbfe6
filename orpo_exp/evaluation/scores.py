"""Scoring examples. Every example counts once, whatever the batch size."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from orpo_exp.console import progress_bar
from orpo_exp.data.stream import Subset
from orpo_exp.evaluation.labels import Labels
from orpo_exp.losses import Hyperparams, LossConfig, loss_shares, pair_metrics
from orpo_exp.parallel.stopping import stop_if_asked
from orpo_exp.storage.memo import NO_MEMO, Memo
from orpo_exp.training.layout import Layout, join_scores
from orpo_exp.types import Example, Metrics, Scores, Totals, Weights

_PAIRS_AT_ONCE = 64  # For each device. Enough to pack well, and few enough to plan quickly.


def score_all(
    layout: Layout,
    weights: Weights,
    count: int,
    examples: Callable[[int, int], list[Example]],
    label: str = "Evaluating",
    memo: Memo = NO_MEMO,
) -> Scores:
    """`examples(start, stop)` gives them a part at a time. `memo` is for these and the weights."""
    if stored := memo.read():
        return Scores(**{name: np.array(*value) for name, value in stored.items()})  # type: ignore[arg-type]
    parts, stride = [], _PAIRS_AT_ONCE * layout.devices
    # `disable=None` keeps a bar inside the training bar out of log files.
    with progress_bar(label, "pairs", total=count, leave=False, disable=None) as bar:
        for start in range(0, count, stride):
            stop_if_asked()
            some = examples(start, min(start + stride, count))
            parts.append(layout.score(weights, some))
            bar.update(len(some))
    scores = join_scores(parts)
    if memo.folder is not None:
        arrays = {name: np.asarray(x) for name, x in scores._asdict().items() if x is not None}
        memo.write({name: (x.tolist(), x.dtype.name) for name, x in arrays.items()})
    return scores


def score_subset(
    layout: Layout, weights: Weights, subset: Subset, label: str, memo: Memo = NO_MEMO
) -> Scores:
    return score_all(layout, weights, len(subset), subset.examples, label, memo.of(subset.digest))


def evaluate(
    layout: Layout,
    weights: Weights,
    subset: Subset,
    beta: float,
    reference: np.ndarray | None,
    labels: Labels | None,
    memo: Memo = NO_MEMO,
) -> tuple[dict[str, float], Scores]:
    """The metrics of the subset taken as one step, and its scores in order.

    Without `reference`, these weights are their own, as at the start of a run.
    """
    began, lengths = time.perf_counter(), subset.index["lengths"]
    scores = score_subset(layout, weights, subset, "Evaluating", memo)
    if layout.loss.needs_reference:
        scores = scores._replace(reference=sums(scores) if reference is None else reference)
    has_rejected = lengths[:, 2] > 0
    paired = (has_rejected, layout.totals(lengths[has_rejected])) if has_rejected.any() else None
    measure = layout.programs.get(_jit_metrics, layout.loss.compiled_part)
    metrics = measure(scores, layout.totals(lengths), layout.loss.hyperparams(beta), paired)
    found = {name: float(value) for name, value in metrics.items()}
    if len(subset.corpus.sources) > 1:
        found |= _by_source(subset, scores, has_rejected)
    if labels is not None:
        memo = memo.of("labels", subset.digest, subset.corpus.fingerprint, len(labels))
        every_label = score_all(layout, weights, len(labels), labels.examples, "Classifying", memo)
        found["classification_accuracy"] = labels.accuracy(sums(every_label))
    seconds = time.perf_counter() - began
    return found | {"seconds": seconds, "pairs_per_second": len(subset) / seconds}, scores


def retain_nll(layout: Layout, weights: Weights, text: Subset, memo: Memo = NO_MEMO) -> float:
    """The mean negative log-likelihood of a token."""
    scores = score_subset(layout, weights, text, "Scoring text", memo)
    return float(-sums(scores)[:, 0].sum(dtype=np.float64) / scores.lengths[:, 0].sum())


def _by_source(subset: Subset, scores: Scores, has_rejected: np.ndarray) -> dict[str, float]:
    found: dict[str, float] = {}
    chosen, rejected = scores.chosen_logps, scores.rejected_logps
    for name, own in subset.by_source().items():
        pairs = own & has_rejected
        means = {"pair_accuracy": (chosen > rejected)[pairs], "logps/chosen": chosen[own]}
        means["logps/rejected"] = rejected[pairs]
        found |= {f"sources/{name}/{k}": float(x.mean()) for k, x in means.items() if len(x)}
    return found


def _jit_metrics(loss: LossConfig) -> Any:
    def held_out_metrics(
        scores: Scores, totals: Totals, hyperparams: Hyperparams, paired: tuple | None
    ) -> Metrics:
        metrics = loss_shares(loss, scores, totals, hyperparams)
        if paired is not None:
            metrics |= pair_metrics(scores._replace(is_pair=paired[0]), paired[1])
        return metrics

    return jax.jit(held_out_metrics)


def sums(scores: Scores) -> np.ndarray:
    """[pairs, 2], each answer's summed log-probability."""
    return np.stack([scores.chosen_logps, scores.rejected_logps], axis=1) * scores.lengths


def score_lines(subset: Subset, scores: Scores) -> Iterator[dict[str, Any]]:
    for at, place in enumerate(subset.places):
        chosen, rejected = subset.corpus.index["lengths"][place, 1:].tolist()
        yield subset.corpus.origin(place) | {
            "prompt_id": f"{subset.corpus.index['prompt_hash'][place]:016x}",
            "logps/chosen": float(scores.chosen_logps[at]),
            "logps/rejected": float(scores.rejected_logps[at]) if rejected else None,
            "tokens/chosen": chosen,
            "tokens/rejected": rejected,
        }
