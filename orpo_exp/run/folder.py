"""A run folder: its lock, its summary and its metrics."""

import fcntl
import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from orpo_exp.errors import OrpoError, first_line
from orpo_exp.paths import read_json, replacing, to_json, write_json, write_jsonl

FORMAT_VERSION = 1
_LIBRARIES = (
    "orpo-exp jax jaxlib flax optax orbax-checkpoint transformers tokenizers datasets wandb"
)
_TRAINING_FILES = ("checkpoints", "metrics.jsonl", "export", "base", "config.yaml")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.base = path / "base"
        self.export = path / "export"
        self.metrics_file = path / "metrics.jsonl"
        self.summary = self._read_summary()

    @property
    def holds_training(self) -> bool:
        return self.summary.get("task") == "train"

    def refuse_strangers(self) -> None:
        """Training must not overwrite files that it didn't write."""
        for name in () if self.holds_training else _TRAINING_FILES:
            if (self.path / name).exists():
                raise OrpoError(
                    f"run_dir {self.path} holds {name}, but no summary.json of a training run. "
                    "Choose a new or empty run_dir."
                )

    def start_summary(self, task: str, **facts: Any) -> None:
        self.summary = {"format_version": FORMAT_VERSION, "task": task}
        self.update_summary(**facts)

    def update_summary(self, **facts: Any) -> None:
        self.summary |= facts | {"versions": _versions()}
        write_json(self.path / "summary.json", self.summary)

    def write_config(self, tree: dict[str, Any]) -> None:
        with replacing(self.path / "config.yaml") as stream:
            yaml.safe_dump(json.loads(json.dumps(tree)), stream, sort_keys=False)

    def read_config(self) -> dict[str, Any]:
        return yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8"))

    def log(self, split: str, step: int, metrics: dict[str, float]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as stream:
            stream.write(to_json({"step": step, "split": split, **metrics}) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics_file.exists():
            return []
        # What follows the last line break is nothing, or a line that a kill cut short.
        lines = self.metrics_file.read_text(encoding="utf-8").split("\n")[:-1]
        return [json.loads(line) for line in lines if line]

    def evaluations(self) -> dict[int, dict[str, Any]]:
        return {line["step"]: line for line in self.read_metrics() if line["split"] == "eval"}

    def rewind_metrics(self, step: int) -> None:
        """Forget the steps after `step`, which are about to run again."""
        write_jsonl(self.metrics_file, [m for m in self.read_metrics() if m["step"] <= step])

    def _read_summary(self) -> dict[str, Any]:
        file = self.path / "summary.json"
        if not file.exists():
            return {}
        try:
            summary = read_json(file)
            is_newer = summary["format_version"] > FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise OrpoError(
                f"{file} is damaged, or not one of ours. Choose another run_dir."
            ) from error
        if is_newer:
            raise OrpoError(
                f"{file} has format_version {summary['format_version']}, and this release reads up "
                f"to {FORMAT_VERSION}. Upgrade orpo-exp."
            )
        return summary


@contextmanager
def open_run_folder(run_dir: str) -> Iterator[RunFolder]:
    """Create and lock the folder. The system frees the lock when the process ends, however."""
    path = Path(run_dir).expanduser().absolute()
    is_new, lock_file = not path.exists(), path / ".lock"
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise OrpoError(
            f"Can't use run_dir {path}: {first_line(error)}. Choose a folder that you can write to."
        ) from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_new = False
            raise OrpoError(
                f"Another job is using run_dir {path}. Wait for it, or choose another run_dir."
            ) from None
        yield RunFolder(path)
    finally:
        if is_new and os.listdir(path) == [lock_file.name]:  # Refused input leaves nothing behind.
            lock_file.unlink()
            path.rmdir()
        os.close(lock)


def _versions() -> dict[str, str | None]:
    def installed(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    return {"python": platform.python_version()} | {n: installed(n) for n in _LIBRARIES.split()}
