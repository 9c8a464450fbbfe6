"""Runs a sweep's trials through Hydra's launcher, and keeps the record that resumes them."""

import os
import secrets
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
from orpo_exp.cli.overrides import as_typed, key_of, quote, spell
from orpo_exp.cli.sweep.space import Point, Space
from orpo_exp.config.settings import Config, flatten
from orpo_exp.console import say
from orpo_exp.errors import EXIT_INTERRUPTED, Interrupted, OrpoError
from orpo_exp.parallel import hosts, stopping
from orpo_exp.reporting.ranking import merit
from orpo_exp.storage.lock import claim
from orpo_exp.storage.paths import make_folder, write_json
from orpo_exp.storage.run_folder import SWEEP_FILE, RunFolder, read_versioned
from orpo_exp.storage.summary import FORMAT_VERSION, Status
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
            self.path, self.record = path, hosts.on_main("sweep read", lambda: _open_record(path))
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
        for number in range(count):
            known = self.record["trials"][number:]
            point = known[0]["swept"] if known else self.space.suggest(results, self.seed)
            trial = known[0] if known else self._add(point)
            outcomes += self._run([trial], number, count)
            folder = self.path / trial["name"]
            results.append((point, hosts.on_main("trial ranked", partial(merit, folder))))
        return outcomes

    def _launch(self, points: list[Point]) -> list[Outcome]:
        known = {frozenset(trial["swept"].items()): trial for trial in self.record["trials"]}
        trials = [known.get(frozenset(p.items())) or self._add(p) for p in points]
        return self._run(trials, 0, len(trials))

    def _add(self, point: Point) -> dict[str, Any]:
        self.record["trials"].append(
            {"name": f"trial_{len(self.record['trials'])}", "swept": point}
        )
        return self.record["trials"][-1]

    def _run(self, trials: list[dict[str, Any]], done: int, count: int) -> list[Outcome]:
        jobs = []
        for number, trial in enumerate(trials, done + 1):
            folder, overrides = self.path / trial["name"], self._overrides(trial["swept"])
            label = " ".join(f"{key}={value}" for key, value in trial["swept"].items())
            about = {"group": self.record["group"], "label": label or trial["name"]}
            about["place"] = f"{number} of {count}"
            jobs.append([*self._tuned(overrides), f"run_dir={quote(str(folder))}"])
            jobs[-1] += [f"+hydra.sweeper.trial.{key}={quote(text)}" for key, text in about.items()]
            trial["command"] = self._command(overrides)
        hosts.on_main("sweep written", lambda: write_json(self.path / SWEEP_FILE, self.record))
        first_number = self.record["trials"].index(trials[0])
        outcomes = [result.return_value for result in self.starter.launch(jobs, first_number)]
        for outcome in outcomes:
            if outcome.exit_status == EXIT_INTERRUPTED:
                raise Interrupted("The sweep is stopped. The same command and run_dir resume it.")
        for trial, outcome in zip(trials, outcomes, strict=True):
            if outcome.exit_status:
                _mark_failed(self.path / trial["name"], outcome.message)
        return outcomes

    def _overrides(self, point: Point) -> list[str]:
        fixed = [line for line in self.space.fixed if not line.startswith("run_dir=")]
        return [*fixed, *(f"{key}={value}" for key, value in point.items())]

    def _load(self, overrides: list[str]) -> DictConfig:
        run_dir = f"run_dir={quote(str(self.master.run_dir))}"
        return self.loader.load_sweep_config(self.master, [*overrides, run_dir])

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


def _open_record(path: Path) -> dict[str, Any]:
    if (path / "summary.json").exists():
        raise OrpoError(f"run_dir {path} holds a single job, not a sweep. Choose another run_dir.")
    new = {"format_version": FORMAT_VERSION, "group": f"{path.name}-{secrets.token_hex(2)}"}
    return read_versioned(path / SWEEP_FILE) or new | {"trials": []}


def _mark_failed(path: Path, message: str) -> None:
    """For a trial that was refused before it began. Any other has its own summary."""
    if not hosts.on_main("trial read", lambda: RunFolder(path).summary.is_training_run):
        folder = RunFolder(path)
        folder.write("", make_folder)
        folder.start_summary(task="train", status=Status.FAILED, error=message)


def _remove_if_empty(folder: str) -> None:
    for inner, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(inner)
