"""A run folder's files. Every host keeps the same picture of them, and process 0 alone writes."""

import json
import os
import platform
import time
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from orpo_exp import hosts
from orpo_exp.errors import OrpoError
from orpo_exp.paths import (
    in_bucket,
    make_folder,
    read_json,
    read_jsonl,
    to_json,
    write_json,
    write_jsonl,
    write_text,
)

FORMAT_VERSION = 1
SWEEP_FILE = "sweep.json"
SAMPLES_FILE = "samples.jsonl"
REFERENCE_FILE = "reference.safetensors"
_LIBRARIES = (
    "orpo-exp jax jaxlib flax optax orbax-checkpoint transformers tokenizers datasets wandb"
)
_TRAINING_FILES: tuple[str, ...] = (
    "checkpoints",
    "metrics.jsonl",
    "export",
    "base",
    "config.yaml",
    SWEEP_FILE,
)
_TRAINING_FILES += (SAMPLES_FILE, REFERENCE_FILE, "evaluations")
_UPLOAD_SECONDS = 30  # A bucket has no append, so there the whole log is sent this often.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.base = path / "base"
        self.export = path / "export"
        self.metrics_file = path / "metrics.jsonl"
        self.summary = read_versioned(path / "summary.json")
        self.metrics = self.read_lines("metrics.jsonl") if self.holds_training else []
        self._uploaded = time.monotonic()

    @property
    def holds_training(self) -> bool:
        return "identity" in self.summary

    def refuse_strangers(self) -> None:
        """Training must not overwrite files that it didn't write."""
        for name in () if self.holds_training else _TRAINING_FILES:
            if (self.path / name).exists():
                remedy = (
                    "Add -m to resume that sweep, or choose" if name == SWEEP_FILE else "Choose"
                )
                raise OrpoError(
                    f"run_dir {self.path} holds {name}, but no summary.json of a training run. "
                    f"{remedy} a new or empty run_dir."
                )

    def start_summary(self, task: str, **facts: Any) -> None:
        self.summary = {"format_version": FORMAT_VERSION, "task": task}
        self.update_summary(**facts)

    def update_summary(self, **facts: Any) -> None:
        self.summary |= facts | {"versions": _versions()}
        self.write_value("summary.json", self.summary)

    def write_config(self, tree: dict[str, Any]) -> None:
        if hosts.is_main():
            text = yaml.safe_dump(json.loads(json.dumps(tree)), sort_keys=False)
            write_text(self.path / "config.yaml", text)

    def read_config(self) -> dict[str, Any]:
        return yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8"))

    def write_value(self, name: str, value: Any) -> None:
        if hosts.is_main():
            write_json(self.path / name, value)

    def write_lines(self, name: str, lines: Iterable[Any]) -> None:
        if hosts.is_main():
            make_folder((self.path / name).parent)
            write_jsonl(self.path / name, lines)

    def read_lines(self, name: str) -> list[dict[str, Any]]:
        try:
            return read_jsonl(self.path / name)
        except ValueError as error:
            raise OrpoError(
                f"{self.path / name} is damaged ({error}). Mend the line, or remove it."
            ) from error

    def log(self, split: str, step: int, metrics: dict[str, float]) -> None:
        line = to_json({"step": step, "split": split, **metrics})
        self.metrics.append(json.loads(line))
        if in_bucket(self.path):
            if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
                self.secure_metrics()
        elif hosts.is_main():
            with self.metrics_file.open("a", encoding="utf-8") as stream:
                stream.write(line + "\n")

    def secure_metrics(self) -> None:
        """Before a checkpoint: a run that resumes from it will not log those steps again."""
        if in_bucket(self.path):
            self.write_lines(self.metrics_file.name, self.metrics)
            self._uploaded = time.monotonic()
        elif hosts.is_main():
            with self.metrics_file.open("a", encoding="utf-8") as stream:
                os.fsync(stream.fileno())

    def rewind_metrics(self, step: int) -> None:
        """Forget the steps after `step`, which are about to run again."""
        self.metrics = [line for line in self.metrics if line["step"] <= step]
        self.write_lines(self.metrics_file.name, self.metrics)

    def evaluations(self) -> dict[int, dict[str, Any]]:
        return {line["step"]: line for line in self.metrics if line["split"] == "eval"}


def scores_file(step: int) -> str:
    """The held-out pairs' scores at one evaluation."""
    return f"evaluations/{step}.jsonl"


def first_and_last(samples: list[dict[str, Any]], step: int | None) -> list[tuple[dict, dict]]:
    """Each prompt's line at step 0, with its line at `step`."""
    first, last = ([line for line in samples if line["step"] == at] for at in (0, step))
    return list(zip(first, last, strict=False))


def read_versioned(file: Path) -> dict[str, Any]:
    """A JSON file of ours that has a `format_version`. Nothing, if it isn't there."""
    if not file.exists():
        return {}
    try:
        found = read_json(file)
        is_newer = found["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise OrpoError(
            f"{file} is damaged, or not one of ours. Choose another run_dir."
        ) from error
    if is_newer:
        raise OrpoError(
            f"{file} has format_version {found['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade orpo-exp."
        )
    return found


@cache
def _versions() -> dict[str, str | None]:
    def installed(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    return {"python": platform.python_version()} | {n: installed(n) for n in _LIBRARIES.split()}
