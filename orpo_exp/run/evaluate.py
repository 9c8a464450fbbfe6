"""Scoring examples, and `task=eval`. Every example counts once, whatever the batch size."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from orpo_exp.batch import Example, Metrics, Scores, Totals
from orpo_exp.console import progress_bar, say
from orpo_exp.data.stream import Subset, whole
from orpo_exp.folder import RunFolder
from orpo_exp.layouts import Layout, Workload
from orpo_exp.layouts.base import join_scores
from orpo_exp.losses import LossConfig, loss_shares, pair_metrics
from orpo_exp.mesh import make_mesh
from orpo_exp.models.lora import LoraSettings
from orpo_exp.run.engine import make_layout
from orpo_exp.run.inputs import Job, load_inputs
from orpo_exp.run.labels import Labels, find_labels
from orpo_exp.state import Weights, first_weights
from orpo_exp.stopping import stop_if_asked

_PAIRS_AT_ONCE = 64  # For each device. Enough to pack well, and few enough to plan quickly.


def score_all(
    layout: Layout,
    weights: Weights,
    count: int,
    examples: Callable[[int, int], list[Example]],
    label: str = "Evaluating",
) -> Scores:
    """`examples(start, stop)` gives them a part at a time."""
    parts, stride = [], _PAIRS_AT_ONCE * layout.devices
    # `disable=None` keeps a bar inside the training bar out of log files.
    with progress_bar(label, "pairs", total=count, leave=False, disable=None) as bar:
        for start in range(0, count, stride):
            stop_if_asked()
            some = examples(start, min(start + stride, count))
            parts.append(layout.score(weights, some))
            bar.update(len(some))
    return join_scores(parts)


def evaluate(
    layout: Layout,
    weights: Weights,
    subset: Subset,
    beta: float,
    reference: np.ndarray | None,
    labels: Labels | None,
) -> tuple[dict[str, float], Scores]:
    """The metrics of the subset taken as one step, and its scores in order."""
    began, lengths = time.perf_counter(), subset.index["lengths"]
    scores = score_all(layout, weights, len(subset), subset.examples)
    if layout.loss.needs_reference:  # With no training, the model is its own reference.
        scores = scores._replace(reference=sums(scores) if reference is None else reference)
    has_rejected = lengths[:, 2] > 0
    paired = (has_rejected, layout.totals(lengths[has_rejected])) if has_rejected.any() else None
    metrics = _metrics(
        layout.program.loss, scores, layout.totals(lengths), layout.knobs(beta), paired
    )
    found = {name: float(value) for name, value in metrics.items()}
    if labels is not None:
        every_label = score_all(layout, weights, len(labels), labels.examples, "Classifying")
        found["classification_accuracy"] = labels.accuracy(sums(every_label))
    seconds = time.perf_counter() - began
    return found | {"seconds": seconds, "pairs_per_second": len(subset) / seconds}, scores


@partial(jax.jit, static_argnums=0)
def _metrics(
    loss: LossConfig, scores: Scores, totals: Totals, knobs: dict[str, Any], paired: tuple | None
) -> Metrics:
    beta = knobs.pop("beta")
    metrics = loss_shares(replace(loss, options=knobs), scores, totals, beta)
    if paired is not None:
        metrics |= pair_metrics(scores._replace(is_pair=paired[0]), paired[1])
    return metrics


def sums(scores: Scores) -> np.ndarray:
    """[pairs, 2], each answer's summed log-probability."""
    return np.stack([scores.chosen_logps, scores.rejected_logps], axis=1) * scores.lengths


def score_lines(subset: Subset, scores: Scores) -> Iterator[dict[str, Any]]:
    for at, place in enumerate(subset.places):
        chosen, rejected = subset.corpus.index["lengths"][place, 1:].tolist()
        yield subset.corpus.origin(place) | {
            "logps/chosen": float(scores.chosen_logps[at]),
            "logps/rejected": float(scores.rejected_logps[at]) if rejected else None,
            "tokens/chosen": chosen,
            "tokens/rejected": rejected,
        }


def describe(metrics: dict[str, float]) -> str:
    names = {"pair_accuracy": "accuracy", "classification_accuracy": "classification accuracy"}
    shares = [f"{title} {metrics[name]:.1%}" for name, title in names.items() if name in metrics]
    return ", ".join([f"loss {metrics['loss']:.4f}", *shares])


def score_file(job: Job, folder: RunFolder) -> None:
    mesh = make_mesh(**asdict(job.config.mesh))
    inputs = load_inputs(job, with_eval=False)
    checks = inputs.check(with_split=False)
    model, everything = inputs.model, whole(inputs.corpus)
    inputs.require_same_on_hosts()
    config = replace(inputs.config, model=replace(inputs.config.model, lora=LoraSettings()))
    labels, lengths = find_labels(inputs, everything), everything.index["lengths"]
    scored = lengths if labels is None else np.concatenate([lengths, labels.longest])
    layout = make_layout(config, model, mesh, Workload(lengths, scored, len(lengths)))
    weights = first_weights(model, layout.architecture, mesh)
    metrics, scores = evaluate(layout, weights, everything, config.loss.beta, None, labels)

    folder.write_lines("scores.jsonl", score_lines(everything, scores))
    inputs.list_lost_rows(folder)
    facts = {"model": model.record(), "held_out": inputs.corpus.fingerprint}
    folder.start_summary("eval", status="finished", eval=metrics, **facts, **checks)
    say(f"\n{model.name} on {len(everything):,} examples: {describe(metrics)}")
    say(f"Wrote scores.jsonl and summary.json in {folder.path}")
