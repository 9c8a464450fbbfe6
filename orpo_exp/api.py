"""The command line's jobs, from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from orpo_exp.cli import sweep as sweeps
from orpo_exp.cli.compose import compose_config, our_hydra
from orpo_exp.cli.overrides import key_of, protect, spell
from orpo_exp.cli.sweep.sweeper import TrialsFailed
from orpo_exp.cli.sweep.trial import TrialRunner
from orpo_exp.config.keys import has_mark
from orpo_exp.config.marks import Mark
from orpo_exp.config.settings import FROM_PYTHON, flatten
from orpo_exp.console import warn
from orpo_exp.data.sources import check_python_data
from orpo_exp.errors import OrpoError
from orpo_exp.parallel import stopping
from orpo_exp.reporting.results import Results, TrainResult, load_run
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.tasks.dispatch import run_job
from orpo_exp.tasks.job import Job

Location = str | os.PathLike[str] | None
Overrides = Sequence[str] | Mapping[str, Any]


def train(
    data: Any,
    *,
    eval_data: Any = None,
    model: Location = None,
    run_dir: Location = None,
    overrides: Overrides = (),
) -> TrainResult:
    """Train, evaluate, checkpoint and export, as `orpo-exp` does.

    `data` and `eval_data` are each a path or hub name, a list of dicts, a list of strings (with
    `loss=sft`), a DataFrame or a `datasets.Dataset`. `model` is `model.path`. `overrides` are the
    command line's, as `["loss.beta=0.5"]` or `{"loss.beta": 0.5}`. Bad input raises `OrpoError`.
    """
    folder = _run(*_command(data, eval_data, model, run_dir, _lines(overrides)))
    return TrainResult(folder.path, folder.export, folder.summary.as_dict())


def evaluate(
    data: Any, *, model: Location = None, run_dir: Location = None, overrides: Overrides = ()
) -> Results:
    """Score every pair of `data` with `model`, as `task=eval` does."""
    lines = _for_task("eval", "evaluate", overrides)
    for line in lines:
        if has_mark(key_of(line), Mark.ONLY_IN_TRAINING):
            warn(f"{key_of(line)} has no effect on evaluate, which scores all of data as it is.")
    return load_run(_run(*_command(data, None, model, run_dir, lines)).path)


def generate(
    data: Any, *, model: Location = None, run_dir: Location = None, overrides: Overrides = ()
) -> Results:
    """Answer each prompt of `data` with `model`, as `task=generate` does. See `.answers`."""
    lines = _for_task("generate", "generate", overrides)
    return load_run(_run(*_command(data, None, model, run_dir, lines)).path)


def compare(
    data: Any,
    *,
    model: Location = None,
    baseline: Location = None,
    run_dir: Location = None,
    overrides: Overrides = (),
) -> Results:
    """Judge `model`'s answers against `baseline`'s, as `task=compare` does. See `.summary`."""
    lines = _for_task("compare", "compare", overrides)
    return load_run(_run(*_command(data, None, model, run_dir, lines, baseline)).path)


def sweep(
    data: Any,
    space: Mapping[str, Iterable[Any] | str] | None = None,
    *,
    eval_data: Any = None,
    model: Location = None,
    run_dir: Location = None,
    overrides: Overrides = (),
) -> Results:
    """Run a trial for each combination of `space`, and rank them, as `orpo-exp -m` does.

    `space` gives each key a list of values, or a string as the command line has it, such as
    `"interval(0.1, 1)"`. Trials that fail are marked in the leaderboard. If all do, it raises.
    """
    if not isinstance(space, Mapping | None):
        raise OrpoError('space must be a dict, such as {"loss.beta": [0.1, 1.0]}.')
    lines = _lines(overrides, sweeping=True)
    for key, values in flatten(space or {}).items():
        if key_of(key) in map(key_of, lines):
            raise OrpoError(f"{key} is in both space and overrides. Leave one out.")
        lines.append(f"{key}={_spell_values(key, values)}")
    lines, rows = _command(data, eval_data, model, run_dir, lines)
    stopping.requested.clear()
    sweeps.register()
    try:
        with our_hydra() as hydra:
            words = [*lines, "hydra.mode=MULTIRUN"]
            path = hydra.multirun("config", TrialRunner(None, **rows), words, False)
    except TrialsFailed as failure:
        if not failure.finished:
            raise
        warn(str(failure))
        path = failure.path
    return load_run(path)


def _for_task(task: str, function: str, overrides: Overrides) -> list[str]:
    lines = _lines(overrides)
    for line in lines:
        if key_of(line) == "task" and line.partition("=")[2] != task:
            raise OrpoError(f"{function} always runs task={task}. Leave {line} out.")
    return [*lines, f"task={task}"]


def _run(overrides: list[str], rows: dict[str, Any]) -> RunFolder:
    config = compose_config(overrides)
    stopping.requested.clear()
    return run_job(Job(config, **rows))


def _lines(overrides: Overrides, sweeping: bool = False) -> list[str]:
    if isinstance(overrides, str):
        raise OrpoError(f"overrides is one string. Pass a list, such as {overrides.split()}.")
    if isinstance(overrides, Mapping):
        return [f"{key}={spell(value)}" for key, value in flatten(overrides).items()]
    return [protect(override, sweeping) for override in overrides]


def _spell_values(key: str, values: Any) -> str:
    if isinstance(values, str):
        return protect(f"{key}={values}", sweeping=True).partition("=")[2]
    spelled = list(map(spell, values)) if isinstance(values, Iterable) else []
    if not spelled:
        raise OrpoError(f"space gives {key} {values!r}. Give it a list of one or more values.")
    return ",".join(spelled)


def _command(
    data: Any,
    eval_data: Any,
    model: Location,
    run_dir: Location,
    overrides: list[str],
    baseline: Location = None,
) -> tuple[list[str], dict[str, Any]]:
    """The overrides with the arguments among them, and any rows that stand in for a path."""
    lines, rows = list(overrides), {}
    for argument, key, value in (
        ("data", "data.path", data),
        ("eval_data", "data.eval_path", eval_data),
        ("model", "model.path", model),
        ("baseline", "compare.baseline", baseline),
        ("run_dir", "run_dir", run_dir),
    ):
        if value is None and argument != "data":
            continue
        is_mixture = (
            isinstance(value, list) and value and all(isinstance(v, os.PathLike) for v in value)
        )
        if not (isinstance(value, str | os.PathLike) or (is_mixture and key.startswith("data."))):
            if not key.startswith("data."):
                raise OrpoError(f"{argument} is a {type(value).__name__}. Give a path or a name.")
            check_python_data(value, argument)
            value, rows[argument] = f"{FROM_PYTHON}{type(value).__name__}", value
        line = protect(f"{key}={spell(value)}")
        for other in overrides:
            if key_of(other) == key and protect(other) != line:
                raise OrpoError(f"{other} contradicts the argument {argument}. Leave one out.")
        lines.append(line)
    return lines, rows
