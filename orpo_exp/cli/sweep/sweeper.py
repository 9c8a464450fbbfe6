"""Runs a sweep's trials through Hydra's launcher, and keeps the record that resumes them."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from orpo_exp.cli.arguments import Arguments
from orpo_exp.cli.compose import to_config, with_tuning
from orpo_exp.cli.experiment import FILE_GROUP
from orpo_exp.cli.outcome import Outcome
from orpo_exp.cli.overrides import as_typed, key_of, literal, spell
from orpo_exp.cli.sweep.record import Settings, Trial, add_trial, is_same, open_record, point_of
from orpo_exp.cli.sweep.space import Point, Space
from orpo_exp.config.settings import Config, flatten
from orpo_exp.console import say
from orpo_exp.errors import EXIT_INTERRUPTED, Interrupted, OrpoError
from orpo_exp.parallel import hosts, stopping
from orpo_exp.reporting.ranking import merit
from orpo_exp.storage.lock import claim
from orpo_exp.storage.paths import make_folder, write_json
from orpo_exp.storage.run_folder import SWEEP_FILE, DamagedFile, RunFolder
from orpo_exp.storage.summary import Status
from orpo_exp.tasks.dispatch import check_code, join_hosts

_OF_THE_SWEEP = ("sweep", "run_dir", "hydra", "distributed")  # No part of a trial on its own.


class TrialsFailed(OrpoError):
    """The sweep ran to its end, and its report is written."""

    def __init__(self, path: Path, finished: int, failed: int) -> None:
        super().__init__(f"{failed} trial(s) diverged or failed. Their errors are above.")
        self.path, self.finished = path, finished


class TrialSweeper(Sweeper):
    def __init__(self, params: Any, trials: int | None, seed: int) -> None:
        if not (trials is None or (isinstance(trials, int) and trials > 0)):
            raise OrpoError(f"hydra.sweeper.trials={trials} is not valid. Use 1 or more, or null.")
        self.params, self.searched, self.seed = params or {}, trials, seed

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self.loader, self.master = hydra_context.config_loader, config
        self.runner = task_function
        self._composed: dict[tuple[str, ...], DictConfig] = {}
        self.starter = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> Path:
        lines = [*(f"{key}={values}" for key, values in self.params.items()), *arguments]
        self.space = Space(OverridesParser.create(self.loader).parse_overrides(lines))
        first = [self.space.suggest([], self.seed)] if self.searched else self.space.grid()
        config = self._any_valid_config(first)
        join_hosts(config)
        with (
            stopping.deferred(hosts.count() > 1),
            hosts.together("sweep done"),
            claim(config.run_dir) as path,
        ):
            plan = {"the swept values": first, "hydra.sweeper.trials": self.searched}
            hosts.require_same("sweeps compared", plan)
            self.path, self.record = path, hosts.on_main("sweep read", lambda: open_record(path))
            self.earlier = len(self.record["trials"])
            try:
                outcomes = self._search(self.searched) if self.searched else self._launch(first)
            finally:
                _remove_if_empty(self.master.hydra.sweep.dir)
            if hosts.is_main():
                # Only a sweep that runs needs the charting library.
                from orpo_exp.reporting.write import write_sweep_report

                write_sweep_report(path)
        failed = sum(outcome.exit_status != 0 for outcome in outcomes)
        say(f"\n{len(outcomes) - failed} of {len(outcomes)} trials finished.")
        if failed:
            raise TrialsFailed(path, len(outcomes) - failed, failed)
        return path

    def _any_valid_config(self, points: list[Point]) -> Config:
        """A bad value fails its own trial. One that all trials share refuses the sweep."""
        refusals = []
        for point in points:
            try:
                config = to_config(self._compose(self._overrides(point)))
                check_code(config)
                return config
            except OrpoError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _search(self, count: int) -> list[Outcome]:
        results: list[tuple[Point, float]] = []
        outcomes = []
        known = [
            trial
            for trial in self.record["trials"]
            if (point := point_of(trial)).keys() == self.space.swept.keys()
            if is_same(trial, point, self._settings(point))
        ]
        for number in range(count):
            is_known = number < len(known)
            point = point_of(known[number]) if is_known else self.space.suggest(results, self.seed)
            trial = known[number] if is_known else self._add(point, self._settings(point))
            outcomes += self._run([(trial, point)], number, count)
            folder = self.path / trial["name"]
            results.append((point, hosts.on_main("trial ranked", partial(merit, folder))))
        return outcomes

    def _launch(self, points: list[Point]) -> list[Outcome]:
        trials: dict[str, tuple[Trial, Point]] = {}
        for point in points:
            settings = self._settings(point)
            free = (trial for trial in self.record["trials"] if trial["name"] not in trials)
            trial = next((t for t in free if is_same(t, point, settings)), None) or self._add(
                point, settings
            )
            trials[trial["name"]] = (trial, point)
        return self._run(list(trials.values()), 0, len(trials))

    def _add(self, point: Point, settings: Settings) -> Trial:
        return add_trial(self.record["trials"], point, settings, self.earlier)

    def _settings(self, point: Point) -> Settings:
        tree: Any = OmegaConf.to_container(self._compose(self._overrides(point)), resolve=True)
        return {
            k: v for k, v in flatten(tree).items() if not k.startswith(("plan.", *_OF_THE_SWEEP))
        }

    def _run(self, trials: list[tuple[Trial, Point]], done: int, count: int) -> list[Outcome]:
        jobs, commands = [], []
        for number, (trial, point) in enumerate(trials, done + 1):
            folder, overrides = self.path / trial["name"], self._overrides(point)
            label = " ".join(f"{key}={value}" for key, value in trial["swept"].items())
            about = {"group": self.record["group"], "label": label or trial["name"]}
            about["place"] = f"{number} of {count}"
            jobs.append([*self._tuned(overrides), f"run_dir={literal(str(folder))}"])
            jobs[-1] += [
                f"+hydra.sweeper.trial.{key}={literal(text)}" for key, text in about.items()
            ]
            commands.append(self._command(overrides))
            trial.setdefault("command", commands[-1])
        self._write_record()
        first_number = self.record["trials"].index(trials[0][0])
        outcomes = [result.return_value for result in self.starter.launch(jobs, first_number)]
        for outcome in outcomes:
            if outcome.exit_status == EXIT_INTERRUPTED:
                raise Interrupted("The sweep is stopped. The same command and run_dir resume it.")
        for (trial, _), outcome, command in zip(trials, outcomes, commands, strict=True):
            if outcome.exit_status:
                _mark_failed(self.path / trial["name"], outcome.message)
            else:  # A refused command must not stand as the one that reproduces a trial.
                trial["command"] = command
        self._write_record()
        return outcomes

    def _write_record(self) -> None:
        trials = [{k: v for k, v in t.items() if k != "ran_with"} for t in self.record["trials"]]
        record = self.record | {"trials": trials}
        hosts.on_main("sweep written", lambda: write_json(self.path / SWEEP_FILE, record))

    def _overrides(self, point: Point) -> list[str]:
        fixed = [line for line in self.space.fixed if not line.startswith("run_dir=")]
        return [*fixed, *(f"{key}={value}" for key, value in point.items())]

    def _load(self, overrides: list[str]) -> DictConfig:
        run_dir = f"run_dir={literal(str(self.master.run_dir))}"
        if (key := tuple(overrides)) not in self._composed:
            self._composed[key] = self.loader.load_sweep_config(self.master, [*overrides, run_dir])
        return self._composed[key]

    def _tuned(self, overrides: list[str]) -> list[str]:
        return with_tuning(overrides, self._load)

    def _compose(self, overrides: list[str]) -> DictConfig:
        composed = self._load(self._tuned(overrides))
        return OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])

    def _command(self, overrides: list[str]) -> str | None:
        """What runs this trial alone. A sweep's file can set other keys too, so we compare."""
        if self.runner.data is not None or self.runner.eval_data is not None:
            return None  # Its rows are in a notebook, where no command can find them.
        alone = [line for line in overrides if not key_of(line).startswith(_OF_THE_SWEEP)]
        if self.master.hydra.runtime.choices.get("sweep"):
            trees: Any = (self._compose(lines) for lines in (overrides, alone))
            wanted, found = (flatten(OmegaConf.to_container(t, resolve=True)) for t in trees)  # type: ignore[arg-type]
            differing = [key for key in wanted if key not in found or found[key] != wanted[key]]
            kept = [key for key in differing if not key.startswith(_OF_THE_SWEEP)]
            alone += [f"{'' if key in found else '+'}{key}={spell(wanted[key])}" for key in kept]
        typed = [as_typed(line) for line in alone if key_of(line) != FILE_GROUP]
        if self._describes_sweep(alone):  # As an experiment's own file may.
            typed += [f"hydra.sweeper.{key}=null" for key in ("params", "trials")]
        return (self.runner.arguments or Arguments()).with_overrides(typed)

    def _describes_sweep(self, overrides: list[str]) -> bool:
        config_name = self.master.hydra.job.config_name
        hydra = self.loader.load_configuration(config_name, overrides, RunMode.RUN).hydra
        return bool(hydra.sweeper.params or hydra.sweeper.trials)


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


def _remove_if_empty(folder: str) -> None:
    for inner, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(inner)
