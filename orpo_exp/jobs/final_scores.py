"""Scores what a finished run exports, beside its starting model, where training could not."""

from dataclasses import replace
from functools import partial
from typing import Any

from orpo_exp.console import say, warn
from orpo_exp.data.stream import Subset
from orpo_exp.evaluation.evaluator import Measured
from orpo_exp.evaluation.judges import Judge
from orpo_exp.evaluation.judges.find import find_judge
from orpo_exp.evaluation.reference import score_for_evaluation
from orpo_exp.jobs.inputs import Inputs
from orpo_exp.parallel import hosts
from orpo_exp.reporting.write import write_run_report
from orpo_exp.storage.run_folder import TEST_FILE, UNQUANTISED_FILE, RunFolder
from orpo_exp.training import memory
from orpo_exp.training.checkpoint import Checkpoints
from orpo_exp.training.layout import Layout
from orpo_exp.training.reference import Reference
from orpo_exp.training.state import initial_weights
from orpo_exp.training.trainer import Trainer

_MOST_MEMORY = 0.8  # The share that the weights may take, which leaves room for scoring.


def score_test_set(folder: RunFolder, inputs: Inputs, layout: Layout) -> None:
    config, subset, exported = inputs.config, inputs.test, folder.summary.export
    assert exported is not None
    say(f"Scoring the starting model and step {exported.step} on {len(subset):,} test examples.")
    with memory.explain_out_of_memory(config, layout), hosts.together("tested"):
        judge = find_judge(config, layout.programs) if config.train.samples else None
        layout = _unquantised(layout) or layout
        metrics = _measure(folder, TEST_FILE, inputs, subset, layout, judge, exported.step)
    folder.update_summary(test=metrics)
    if hosts.is_main():
        write_run_report(folder)


def score_unquantised(
    folder: RunFolder, inputs: Inputs, layout: Layout, judge: Judge | None, step: int
) -> None:
    """QLoRA's export is its adapter on the weights as stored, which training never ran."""
    if (whole := _unquantised(layout)) is None:
        warn(
            "the export's unquantised weights don't fit these devices, so the run's figures are "
            "the quantised model's. Score the export with task=eval on larger ones."
        )
        return
    say("Scoring the export and the starting model, with their weights unquantised.")
    metrics = _measure(folder, UNQUANTISED_FILE, inputs, inputs.held_out, whole, judge, step)
    folder.update_summary(unquantised=metrics, eval={"step": step, **metrics["after"]})


def _unquantised(layout: Layout) -> Layout | None:
    """None unless the layout is quantised, and its weights fit when they aren't."""
    architecture = layout.architecture
    if architecture.lora is None or not layout.is_quantised:
        return None
    lora = replace(architecture.lora, frozen_dtype=architecture.dtype)
    whole = replace(layout, architecture=replace(architecture, lora=lora))
    fits = memory.resident_gib(whole) <= _MOST_MEMORY * memory.available_gib(whole)
    return whole if fits else None


def _measure(
    folder: RunFolder,
    name: str,
    inputs: Inputs,
    subset: Subset,
    layout: Layout,
    judge: Judge | None,
    step: int,
) -> dict[str, Any]:
    """Writes the scores and answers under `name`, and gives the metrics `before` and `after`."""
    config, evaluator = inputs.config, inputs.evaluator(subset, judge)
    load = partial(initial_weights, inputs.model, layout.architecture, layout.mesh)
    reference = None
    if layout.loss.needs_reference:
        reference = Reference(lambda: (layout.scorer, load()))
        if inputs.reference is not None:
            reference = inputs.reference_of(inputs.reference, layout)
        score_for_evaluation(reference, subset, layout.loss, inputs.window)
    params, frozen = load()
    before = evaluator.measure(Trainer(config, layout, (params, frozen), reference), 0)
    del params  # So that one model is held at a time.
    checkpoints = Checkpoints(folder.checkpoints, layout.programs)
    params = checkpoints.restore_params(step, layout.abstract_state().params)
    after = evaluator.measure(Trainer(config, layout, (params, frozen), reference), step)
    return write_scores(folder, name, step, before, after)


def write_scores(
    folder: RunFolder, name: str, step: int, before: Measured, after: Measured
) -> dict[str, Any]:
    def lines(found: Measured) -> dict[str, Any]:
        return {"scores": found.scores, "answers": found.answers}

    folder.write_value(name, {"before": lines(before), "after": lines(after)})
    return {"step": step, "before": before.metrics, "after": after.metrics}
