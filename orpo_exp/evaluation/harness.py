"""Runs the tasks of `eval.tasks` through lm-evaluation-harness."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from orpo_exp.config.settings import Config, EvalSettings
from orpo_exp.errors import Interrupted, OrpoError, did_you_mean, first_line, is_out_of_memory
from orpo_exp.evaluation.evaluator import Measured, Measures
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.storage.memo import NO_MEMO, Memo
from orpo_exp.storage.run_folder import RunFolder, tasks_file
from orpo_exp.training.trainer import Trainer


class TaskResults(NamedTuple):
    metrics: dict[str, float]  # As `tasks/NAME/METRIC`.
    documents: dict[str, Any]  # By the same names: `sign`, and each document's `values`.


class Harness:
    def __init__(self, settings: EvalSettings, model: ModelFolder, tokenizer: Any) -> None:
        if model.has_score_head:
            raise OrpoError("eval.tasks need a language model, not a reward model. Leave them out.")
        self.settings, self.tokenizer = settings, tokenizer
        self.end_ids = model.end_ids or [tokenizer.eos_token_id]
        self._manager = _task_manager(settings)

    def run(self, trainer: Trainer) -> TaskResults:
        from lm_eval import simple_evaluate

        from orpo_exp.evaluation.harness_model import LiveModel

        with _as_short_errors():
            found = simple_evaluate(
                LiveModel(trainer, self.tokenizer, self.end_ids),
                tasks=list(self.settings.tasks),
                num_fewshot=self.settings.num_fewshot,
                limit=self.settings.limit,
                task_manager=self._manager,
                bootstrap_iters=0,
                torch_random_seed=None,
            )
        metrics, documents = {}, dict[str, Any]()
        for task, figures in found["results"].items():
            lines = list(_documents(found, task))
            for key, value in figures.items():
                metric, _, kind = key.partition(",")
                if not kind or metric.endswith("_stderr") or not isinstance(value, Real):
                    continue
                name = f"tasks/{task}/{metric}" + ("" if kind == "none" else f"_{kind}")
                metrics[name] = float(value)
                values: list[Any] = [line.get(metric) for line in lines if line["filter"] == kind]
                # Some metrics, such as BLEU and perplexity, are no mean over the documents.
                if values and all(isinstance(own, Real) for own in values):
                    is_mean = abs(sum(values) / len(values) - metrics[name]) < 1e-6
                    sign = -1 if found["higher_is_better"][task].get(metric) is False else 1
                    own = {"sign": sign, "values": list(map(float, values))}
                    documents |= {name: own} if is_mean else {}
        return TaskResults(metrics, documents)


@dataclass
class WithTasks:
    """An evaluator that also runs the tasks."""

    evaluator: Measures
    harness: Harness
    folder: RunFolder

    def __post_init__(self) -> None:
        self.config: Config = self.evaluator.config
        self.judge = self.evaluator.judge

    def judged(self, lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return self.evaluator.judged(lines)

    def measure(self, trainer: Trainer, step: int, memo: Memo = NO_MEMO) -> Measured:
        measured = self.evaluator.measure(trainer, step, memo)
        memo = memo.of("tasks", self.config.eval)
        metrics, documents = memo.get(lambda: self.harness.run(trainer))
        self.folder.write_value(tasks_file(step), documents)
        return measured._replace(metrics=measured.metrics | metrics)


def _documents(found: dict[str, Any], task: str) -> Iterator[dict[str, Any]]:
    """A group has those of its tasks."""
    yield from sorted(found["samples"].get(task, ()), key=lambda line: line["doc_id"])
    for inner in found.get("group_subtasks", {}).get(task, ()):
        yield from _documents(found, inner)


@cache
def _task_manager(settings: EvalSettings) -> Any:
    """The library's own tasks take seconds to list, so they are left out where none is named."""
    if find_spec("lm_eval") is None:
        raise OrpoError("eval.tasks needs lm-evaluation-harness. Run pip install 'orpo-exp[eval]'.")
    from lm_eval.tasks import TaskManager

    own = settings.include_path and Path(settings.include_path).expanduser()
    if own and not own.is_dir():
        raise OrpoError(f"eval.include_path: there is no folder {own}. Name that of your tasks.")
    known: Sequence[str] = ()
    for with_defaults in (False, True):
        with _as_short_errors():
            manager = TaskManager(include_path=own and str(own), include_defaults=with_defaults)
        if not (unknown := set(settings.tasks) - set(known := manager.all_tasks)):
            return manager
    raise OrpoError(
        f"eval.tasks: there is no task {min(unknown)}.{did_you_mean(min(unknown), known)} "
        "`lm-eval ls tasks` lists them, and eval.include_path adds your own."
    )


@contextmanager
def _as_short_errors() -> Iterator[None]:
    try:
        yield
    except (OrpoError, Interrupted):
        raise
    except Exception as error:  # A task's files and code can raise anything.
        if is_out_of_memory(error):
            raise
        raise OrpoError(
            f"eval.tasks: lm-evaluation-harness raised {type(error).__name__}: "
            f"{first_line(error)}. Check the task's YAML file and its data, and run again."
        ) from error
