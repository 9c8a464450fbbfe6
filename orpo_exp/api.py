"""`orpo_exp.train`: the command line's main job, from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orpo_exp import stopping
from orpo_exp.compose import compose_config, spell
from orpo_exp.data.sources import check_python_data
from orpo_exp.errors import OrpoError
from orpo_exp.run.inputs import Job
from orpo_exp.run.tasks import run_job


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    export_dir: Path
    summary: dict[str, Any]  # As in `summary.json`.


def train(
    data: Any,
    *,
    eval_data: Any = None,
    model: str | os.PathLike[str] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
) -> TrainResult:
    """Train, evaluate, checkpoint and export, as `python -m orpo_exp` does.

    `data` and `eval_data` are each a path or hub name, a list of dicts, a list of strings (with
    `loss=sft`) or a `datasets.Dataset`. `model` is `model.path`. `overrides` are the command
    line's, as `["loss.beta=0.5"]` or `{"loss.beta": 0.5}`. Bad input raises `OrpoError`.
    """
    if isinstance(overrides, str):
        raise OrpoError(f"overrides is one string. Pass a list, such as {overrides.split()}.")
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={spell(value)}" for key, value in overrides.items()]
    paths = {"model.path": model, "run_dir": run_dir}
    rows = {}
    for argument, key, value in (
        ("data", "data.path", data),
        ("eval_data", "data.eval_path", eval_data),
    ):
        if isinstance(value, str | os.PathLike):
            paths[key] = value
        elif value is not None or argument == "data":
            check_python_data(value, argument)
            paths[key], rows[argument] = f"python:{type(value).__name__}", value
    given = [f"{key}={spell(value)}" for key, value in paths.items() if value is not None]
    config = compose_config([*overrides, *given])
    stopping.requested.clear()
    folder = run_job(Job(config, data=rows.get("data"), eval_data=rows.get("eval_data")))
    return TrainResult(folder.path, folder.export, folder.summary)
