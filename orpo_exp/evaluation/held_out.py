"""The hook that evaluates on the held-out pairs, and writes what it finds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orpo_exp.evaluation.examiner import Examiner
from orpo_exp.storage.memo import NO_MEMO, Memo
from orpo_exp.storage.run_folder import SAMPLES_FILE, RunFolder, scores_file
from orpo_exp.training.loop import Hook, Loop, recurs
from orpo_exp.training.state import TrainState

_SHOWN = ("step", "prompt", "answer", "reward")


@dataclass
class Evaluation(Hook):
    examiner: Examiner
    folder: RunFolder
    log_table: Callable[[str, int, list[dict[str, Any]]], None]
    start_memo: Memo  # For the starting weights.

    def on_start(self, loop: Loop) -> None:
        if loop.step not in self.folder.evaluations():
            self.after_step(loop)

    def needs_state(self, step: int) -> bool:
        return recurs(step, self.examiner.config.train.eval_every)

    def after_step(self, loop: Loop) -> None:
        if loop.step == 0 or loop.is_due(self.examiner.config.train.eval_every):
            metrics = self.evaluate(loop.state)
            loop.report("eval", metrics)
            self.folder.update_summary(eval={"step": loop.step, **metrics})

    def evaluate(self, state: TrainState) -> dict[str, float]:
        step, folder = int(state.step), self.folder
        memo = NO_MEMO if step else self.start_memo
        metrics, scores, answers = self.examiner.measure(state.weights, step, memo)
        if answers:
            steps = folder.evaluations().keys() - {step}
            earlier = [line for line in folder.read_lines(SAMPLES_FILE) if line["step"] in steps]
            folder.write_lines(SAMPLES_FILE, earlier + answers)
            shown = [{key: line[key] for key in _SHOWN if key in line} for line in answers]
            self.log_table("samples", step, shown)
        lines = self.examiner.lines(scores)
        folder.write_lines(scores_file(step), lines)
        if worst := [line for line in lines if "prompt" in line]:
            self.log_table("worst_pairs", step, worst)
        return metrics
