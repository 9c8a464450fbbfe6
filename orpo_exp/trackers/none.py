"""No tracker: metrics go to `metrics.jsonl` alone."""

from orpo_exp.trackers import RunInfo, Tracker, TrackerSettings


def start(settings: TrackerSettings, run: RunInfo) -> Tracker:
    return Tracker()
