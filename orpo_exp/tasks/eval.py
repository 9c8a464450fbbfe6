"""`task=eval`: scores every pair of a file with a model."""

from dataclasses import asdict, replace

import numpy as np

from orpo_exp.config.settings import LoraSettings
from orpo_exp.console import describe, say
from orpo_exp.data.stream import whole
from orpo_exp.evaluation.scores import evaluate, retain_nll, score_lines
from orpo_exp.parallel.mesh import make_mesh
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status
from orpo_exp.tasks.inputs import load_inputs
from orpo_exp.tasks.job import Job
from orpo_exp.training.layout import Workload
from orpo_exp.training.setup import check_loss, make_layout
from orpo_exp.training.state import initial_weights


def run(job: Job, folder: RunFolder) -> None:
    mesh = make_mesh(**asdict(job.config.mesh))
    check_loss(job.config)
    inputs = load_inputs(job, with_eval=False)
    checks = inputs.check(job.shared, with_split=False)
    model, everything = inputs.model, whole(inputs.corpus)
    inputs.require_same_on_hosts()
    config = replace(inputs.config, model=replace(inputs.config.model, lora=LoraSettings()))
    labels, lengths = inputs.labels(everything), everything.index["lengths"]
    scored = np.concatenate([lengths, *inputs.scored_lengths(labels)])
    workload = Workload(lengths, scored, len(lengths))
    layout = make_layout(config, model, mesh, workload, job.shared.programs)
    weights = initial_weights(model, layout.architecture, mesh)
    metrics, scores = evaluate(layout, weights, everything, config.loss.beta, None, labels)
    if inputs.retained is not None:
        metrics["retain_nll"] = retain_nll(layout, weights, inputs.retained)

    folder.write_lines("scores.jsonl", score_lines(everything, scores))
    inputs.list_lost_rows(folder)
    about = {"model": model.record(), "held_out": inputs.corpus.fingerprint}
    folder.start_summary(task="eval", status=Status.FINISHED, eval=metrics, **about, **checks)
    say(f"\n{model.name} on {len(everything):,} examples: {describe(metrics)}")
    say(f"Wrote scores.jsonl and summary.json in {folder.path}")
