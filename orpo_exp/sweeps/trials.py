"""A sweep's trials: hands them to the launcher, and keeps their record and their outcomes."""

from pathlib import Path
from typing import Any, NamedTuple

from orpo_exp.composition.outcome import Outcome
from orpo_exp.composition.overrides import literal, spell
from orpo_exp.errors import EXIT_INTERRUPTED, Interrupted
from orpo_exp.parallel import hosts
from orpo_exp.reporting import trackers
from orpo_exp.reporting.runs import Run
from orpo_exp.storage.paths import make_folder, write_json
from orpo_exp.storage.run_folder import SWEEP_FILE, DamagedFile, RunFolder, open_trial
from orpo_exp.storage.summary import Status, Summary
from orpo_exp.sweeps.composer import Composer
from orpo_exp.sweeps.record import Trial, add_trial, is_same, kept_defaults, open_record
from orpo_exp.sweeps.space import Point
from orpo_exp.sweeps.trial import TrialRunner


class Entry(NamedTuple):
    """A trial of the record, with the point that this command has for it."""

    trial: Trial
    point: Point

    @property
    def name(self) -> str:
        return self.trial["name"]


class Trials:
    def __init__(self, path: Path, composer: Composer, starter: Any, runner: TrialRunner) -> None:
        self.path, self.composer, self.starter, self.runner = path, composer, starter, runner
        self.record = hosts.on_main("sweep read", lambda: open_record(path))
        self.earlier, self.launched = len(self.record["trials"]), 0
        self.entries: dict[str, Entry] = {}  # Those that this command has launched.
        self.outcomes: dict[str, Outcome] = {}  # And the latest of each.

    def entry(self, point: Point, taken: set[str]) -> Entry:
        trials = self.record["trials"]
        settings, typed = self.composer.settings(point), self.composer.typed_keys(point)
        free = (trial for trial in trials if trial["name"] not in taken)
        trial: Trial = next((t for t in free if is_same(t, point, settings, typed)), {})
        kept = kept_defaults(trial, trials, settings, typed)
        trial = trial or add_trial(trials, point, settings | kept, typed, self.earlier)
        taken.add(trial["name"])
        return Entry(trial, point | {f"++{key}": spell(value) for key, value in kept.items()})

    def summaries(self, setting: list[Entry]) -> list[Summary]:
        """With each trial's result as its `eval`. One that just failed has none."""
        runs = [Run(open_trial(self.path / entry.name)) for entry in setting]
        return [
            Summary()
            if self.outcomes[run.name].exit_status
            else run.summary.model_copy(update={"eval": run.held_out})
            for run in runs
        ]

    def place(self, entry: Entry, place: str = "") -> trackers.Trial:
        label = " ".join(f"{key}={value}" for key, value in entry.trial["swept"].items())
        return trackers.Trial(self.record["group"], label or entry.name, place)

    def run(self, entries: list[Entry], done: int, count: int, **orders: Any) -> None:
        """`orders` are for `TrialRunner`, in whichever process the launcher picks."""
        jobs, commands, runner = [], [], self.runner
        has_rows = runner.data is not None or runner.eval_data is not None  # No command has those.
        for number, entry in enumerate(entries, done + 1):
            place = "the test set" if orders.get("is_tested") else f"{number} of {count}"
            about = self.place(entry, place)._asdict() | orders
            run_dir = f"run_dir={literal(str(self.path / entry.name))}"
            own = [f"+hydra.sweeper.trial.{key}={literal(str(x))}" for key, x in about.items()]
            jobs.append([*self.composer.overrides(entry.point), run_dir, *own])
            if entry.name not in self.entries:
                command = None if has_rows else self.composer.command(entry.point, runner.arguments)
                entry.trial.setdefault("command", command)
                commands.append((entry, command))
            self.entries[entry.name] = entry
        self.write_record()
        results = self.starter.launch(jobs, self.launched)
        self.launched += len(jobs)
        outcomes = [result.return_value for result in results]
        if any(outcome.exit_status == EXIT_INTERRUPTED for outcome in outcomes):
            raise Interrupted("The sweep is stopped. The same command and run_dir resume it.")
        for entry, outcome in zip(entries, outcomes, strict=True):
            self.outcomes[entry.name] = outcome
            if outcome.exit_status:
                _mark_failed(self.path / entry.name, outcome.message)
        for entry, command in commands:  # A refused command must not stand as a trial's own.
            if not self.outcomes[entry.name].exit_status:
                entry.trial["command"] = command
        self.write_record()

    def write_record(self) -> None:
        hosts.on_main("sweep written", lambda: write_json(self.path / SWEEP_FILE, self.record))


def _mark_failed(path: Path, message: str) -> None:
    """For a trial that was refused before it began. Any other has its own summary."""
    if not hosts.on_main("trial read", lambda: _has_a_result(path)):
        folder = RunFolder(path)
        folder.write("", make_folder)
        folder.start_summary(task="train", status=Status.FAILED, error=message)


def _has_a_result(path: Path) -> bool:
    try:
        summary = RunFolder(path).summary
    except DamagedFile:  # The user may yet mend it.
        return True
    return summary.is_training_run or summary.status == Status.FINISHED
