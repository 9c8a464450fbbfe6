"""Held-out evaluation, and `task=eval`. Every example counts once, whatever the batch size."""

import time
from dataclasses import asdict

import numpy as np

from orpo_exp.batch import Params, Scores
from orpo_exp.console import progress_bar, say
from orpo_exp.data.stream import Subset, whole
from orpo_exp.hf.weights import load_params
from orpo_exp.layouts import Layout
from orpo_exp.layouts.base import count_totals, join_scores
from orpo_exp.losses import loss_shares, pair_metrics
from orpo_exp.mesh import make_mesh
from orpo_exp.paths import write_jsonl
from orpo_exp.run.engine import make_layout
from orpo_exp.run.folder import RunFolder
from orpo_exp.run.inputs import Job, load_inputs

_PAIRS_AT_ONCE = 64  # For each device. Enough to pack well, and few enough to plan quickly.


def evaluate(
    layout: Layout, params: Params, subset: Subset, beta: float
) -> tuple[dict[str, float], Scores]:
    """The metrics of the subset taken as one step, and its scores in order."""
    began, parts, stride = time.perf_counter(), [], _PAIRS_AT_ONCE * layout.devices
    # `disable=None` keeps a bar inside the training bar out of log files.
    with progress_bar("Evaluating", "pairs", total=len(subset), leave=False, disable=None) as bar:
        for start in range(0, len(subset), stride):
            examples = subset.examples(start, start + stride)
            parts.append(layout.score(params, examples))
            bar.update(len(examples))
    scores, lengths = join_scores(parts), subset.index["lengths"]
    metrics = loss_shares(layout.loss, scores, count_totals(lengths, layout.loss), beta)
    if (has_rejected := lengths[:, 2] > 0).any():
        totals = count_totals(lengths[has_rejected], layout.loss)
        metrics |= pair_metrics(scores._replace(is_pair=has_rejected), totals)
    found = {name: float(value) for name, value in metrics.items()}
    seconds = time.perf_counter() - began
    return found | {"seconds": seconds, "pairs_per_second": len(subset) / seconds}, scores


def describe(metrics: dict[str, float]) -> str:
    accuracy = metrics.get("pair_accuracy")
    return f"loss {metrics['loss']:.4f}" + (
        "" if accuracy is None else f", accuracy {accuracy:.1%}"
    )


def score_file(job: Job, folder: RunFolder) -> None:
    mesh = make_mesh(**asdict(job.config.mesh))
    inputs = load_inputs(job, with_eval=False)
    checks = inputs.check(with_split=False)
    corpus, model = inputs.corpus, inputs.model
    lengths = corpus.index["lengths"]
    layout = make_layout(inputs.config, model.spec, mesh, lengths, len(corpus))
    params = load_params(model, mesh)
    metrics, scores = evaluate(layout, params, whole(corpus), inputs.config.loss.beta)

    rejected = np.where(lengths[:, 2] > 0, scores.rejected_logps, np.nan)
    logps = zip(scores.chosen_logps.tolist(), rejected.tolist(), strict=True)
    lines = (
        corpus.origin(place) | {"logps/chosen": chosen, "logps/rejected": rejected}
        for place, (chosen, rejected) in enumerate(logps)
    )
    write_jsonl(folder.path / "scores.jsonl", lines)
    inputs.list_lost_rows(folder)
    folder.start_summary("eval", status="finished", eval=metrics, model=model.record(), **checks)
    say(f"\n{model.name} on {len(corpus):,} examples: {describe(metrics)}")
    say(f"Wrote scores.jsonl and summary.json in {folder.path}")
