"""Trackers: where metrics go, besides `metrics.jsonl`.

Each is one module here, named as its preset's `kind`, with

    def start(settings: TrackerSettings, run: RunInfo) -> Tracker

and, if it can show a report of its own,

    def publish(settings, runs: list[Listed], about: dict, earlier: dict) -> dict | None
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
    folder: Path  # A local one.
    config: dict[str, Any]
    trial: "Trial | None"


class Trial(NamedTuple):
    """A run's place in a sweep."""

    group: str
    label: str  # What sets it apart from the others.


class Listed(NamedTuple):
    """A run to show in a report."""

    id: str
    entity: str | None
    project: str | None


class Tracker:
    """The interface. As it stands it discards everything."""

    def log(self, split: str, step: int, metrics: dict[str, float]) -> None:
        """`split` is "train" or "eval". After a resume, steps may come again."""

    def log_table(self, name: str, step: int, rows: list[dict[str, Any]]) -> None:
        """Rows of text and numbers, all with the same keys."""

    def finish(self, summary: dict[str, Any]) -> None:
        """`summary` is that of `summary.json`."""


def start_tracker(settings: TrackerSettings, run: RunInfo) -> Tracker:
    return load_plugin(__name__, settings.kind).start(settings, run)


def publish_report(
    settings: TrackerSettings, runs: list[Listed], about: dict[str, Any], earlier: dict[str, str]
) -> dict[str, str] | None:
    """`about` has `title`, `notes` and the swept `keys`. The result has a `url`, and comes back as
    `earlier` the next time."""
    publish = getattr(load_plugin(__name__, settings.kind), "publish", None)
    return publish(settings, runs, about, earlier) if publish else None
