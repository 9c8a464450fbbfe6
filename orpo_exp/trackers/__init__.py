"""Trackers: where metrics go, besides `metrics.jsonl`.

Each is one module here, named as its preset's `kind`, with

    def start(settings: TrackerSettings, run: RunInfo) -> Tracker
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from orpo_exp.plugins import load_plugin


@dataclass(frozen=True)
class TrackerSettings:
    kind: str
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: tuple[str, ...] = ()
    mode: Literal["online", "offline", "disabled"] | None = None
    system_stats: bool = False


class RunInfo(NamedTuple):
    id: str  # The same after a resume.
    folder: Path
    config: dict[str, Any]
    sweep: str | None  # The name of the sweep that this run is a trial of.


class Tracker:
    """The interface. As it stands it discards everything."""

    def log(self, split: str, step: int, metrics: dict[str, float]) -> None:
        """`split` is "train" or "eval". After a resume, steps may come again."""

    def finish(self, status: str) -> None:
        """`status` is that of `summary.json`."""


def start_tracker(settings: TrackerSettings, run: RunInfo) -> Tracker:
    return load_plugin(__name__, settings.kind).start(settings, run)
