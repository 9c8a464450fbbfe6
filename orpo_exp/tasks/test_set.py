"""Scores a finished run, and its starting model, on the prompts of `data.test_fraction`."""

from typing import Any

import numpy as np

from orpo_exp.console import say
from orpo_exp.evaluation.examiner import Measured
from orpo_exp.evaluation.judges.find import find_judge
from orpo_exp.evaluation.scores import score_lines, sums
from orpo_exp.parallel import hosts
from orpo_exp.reporting.write import write_run_report
from orpo_exp.storage.run_folder import TEST_FILE, RunFolder
from orpo_exp.tasks.inputs import Inputs
from orpo_exp.training.checkpoint import Checkpoints
from orpo_exp.training.layout import Layout
from orpo_exp.training.memory import advising
from orpo_exp.training.state import initial_weights


def score_test_set(folder: RunFolder, inputs: Inputs, layout: Layout) -> None:
    config, subset, exported = inputs.config, inputs.test, folder.summary.export
    assert exported is not None
    say(f"Scoring the starting model and step {exported.step} on {len(subset):,} test examples.")
    with advising(config, layout), hosts.together("tested"):
        judge = find_judge(config, layout.programs) if config.train.samples else None
        examiner = inputs.examiner(subset, layout, judge, None)
        params, frozen = initial_weights(inputs.model, layout.architecture, layout.mesh)
        before = examiner.measure((params, frozen), 0)
        examiner.reference = np.zeros((len(subset.corpus), 2), np.float32)
        examiner.reference[subset.places] = sums(before.scores)
        del params  # So that one model is held at a time.
        checkpoints = Checkpoints(folder.checkpoints, layout.programs)
        params = checkpoints.restore_params(exported.step, layout.abstract_state().params)
        after = examiner.measure((params, frozen), exported.step)

    def lines(found: Measured) -> dict[str, Any]:
        return {"scores": list(score_lines(subset, found.scores)), "answers": found.answers}

    folder.write_value(TEST_FILE, {"before": lines(before), "after": lines(after)})
    metrics = {"before": before.metrics, "after": after.metrics}
    folder.update_summary(test={"step": exported.step, **metrics})
    if hosts.is_main():
        write_run_report(folder)
