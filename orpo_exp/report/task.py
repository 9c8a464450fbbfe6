"""Writes the reports: at the end of a run or a sweep, and as `task=report`."""

from pathlib import Path

from orpo_exp import hosts
from orpo_exp.config import Config
from orpo_exp.console import say
from orpo_exp.errors import OrpoError
from orpo_exp.folder import SWEEP_FILE, RunFolder
from orpo_exp.paths import as_path, read_json, write_json, write_text
from orpo_exp.report import ranking
from orpo_exp.report.ranking import Leaderboard
from orpo_exp.report.runs import Run, sweep_runs
from orpo_exp.trackers import Listed, TrackerSettings, publish_report

REPORT_FILE = "report.html"
_PUBLISHED_FILE = "published_report.json"  # So that saving again replaces it.


def write_run_report(folder: RunFolder) -> Leaderboard:
    return _write_page(folder.path, [Run(folder)], is_sweep=False)


def write_sweep_report(path: Path) -> Leaderboard:
    board = _write_page(path, sweep_runs(path), is_sweep=True)
    ranking.write_csv(board, path / "leaderboard.csv")
    say(f"\n{ranking.as_text(board)}")
    if winner := board.winner:
        say(f"\nThe winner is in {winner.folder.path}. To reproduce it:\n  {winner.command}")
    say(f"\nReport: {path / REPORT_FILE}")
    return board


def _write_page(path: Path, runs: list[Run], is_sweep: bool) -> Leaderboard:
    from orpo_exp.report.page import render  # Matplotlib shouldn't delay a run's first step.

    board = ranking.rank(runs)
    write_text(path / REPORT_FILE, render(path.name, board, is_sweep))
    return board


def report_task(config: Config) -> RunFolder:
    folder = RunFolder(as_path(config.run_dir))
    is_sweep = (folder.path / SWEEP_FILE).exists()
    if not (is_sweep or folder.holds_training):
        raise OrpoError(f"{folder.path} holds no run and no sweep. Set run_dir to one to review.")
    if hosts.is_main():
        board = write_sweep_report(folder.path) if is_sweep else write_run_report(folder)
        if not is_sweep:
            say(f"Report: {folder.path / REPORT_FILE}")
        _publish(config.tracker, board, folder.path)
    return folder


def _publish(settings: TrackerSettings, board: Leaderboard, path: Path) -> None:
    runs = [
        Listed(run.summary["id"], run.config["tracker.entity"], run.config["tracker.project"])
        for run in (standing.run for standing in board.standings)
        if run.config.get("tracker.kind") == settings.kind
    ]
    file = path / _PUBLISHED_FILE
    about = {"title": path.name, "notes": board.notes, "keys": board.keys}
    earlier = read_json(file) if file.exists() else {}
    if runs and (published := publish_report(settings, runs, about, earlier)):
        write_json(file, published)
        say(f"W&B Report: {published['url']}")
