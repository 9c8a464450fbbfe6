"""Writes the reports: at the end of a run or a sweep, and as `task=report`."""

from functools import partial
from pathlib import Path

from orpo_exp.config.settings import TrackerSettings
from orpo_exp.console import say
from orpo_exp.reporting import ranking
from orpo_exp.reporting.ranking import Leaderboard
from orpo_exp.reporting.runs import Run, sweep_runs
from orpo_exp.reporting.trackers import Listed, wandb
from orpo_exp.storage.ownership import Written
from orpo_exp.storage.paths import read_json, write_json, write_text
from orpo_exp.storage.run_folder import RunFolder

REPORT_FILE = "report.html"
_PUBLISHED_FILE = "published_report.json"  # So that saving again replaces it.


def write_run_report(folder: RunFolder) -> Leaderboard:
    return _write_page(folder.written, [Run(folder)], is_sweep=False)


def write_sweep_report(path: Path) -> Leaderboard:
    written = Written(path, "sweep")
    board = _write_page(written, sweep_runs(path), is_sweep=True)
    written.write("leaderboard.csv", partial(ranking.write_csv, board))
    say(f"\n{ranking.as_text(board)}")
    if winner := board.winner:
        again = f" To reproduce it:\n  {winner.command}" if winner.command else ""
        say(f"\nThe winner is in {winner.folder.path}.{again}")
    say(f"\nReport: {path / REPORT_FILE}")
    return board


def _write_page(written: Written, runs: list[Run], is_sweep: bool) -> Leaderboard:
    from orpo_exp.reporting.page import render  # Matplotlib shouldn't delay a run's first step.

    board = ranking.rank(runs)
    written.write(
        REPORT_FILE, partial(write_text, text=render(written.folder.name, board, is_sweep))
    )
    return board


def publish(settings: TrackerSettings, board: Leaderboard, path: Path) -> None:
    """Save a W&B Report on the runs that were logged there."""
    runs = [
        Listed(run.summary.id, run.config["tracker.entity"], run.config["tracker.project"])
        for run in (standing.run for standing in board.standings)
        if run.config.get("tracker.kind") == settings.kind == "wandb"
    ]
    file = path / _PUBLISHED_FILE
    about = {"title": path.name, "notes": board.notes, "keys": board.keys}
    earlier = read_json(file) if file.exists() else {}
    if runs and (published := wandb.publish(settings, runs, about, earlier)):
        write_json(file, published)
        say(f"W&B Report: {published['url']}")
