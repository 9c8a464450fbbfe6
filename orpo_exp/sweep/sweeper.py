"""Runs a sweep's trials through Hydra's launcher, and keeps the record that resumes them."""

import os
import secrets
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig, OmegaConf

from orpo_exp import hosts, stopping
from orpo_exp.compose import as_typed, quote, spell, to_config
from orpo_exp.console import say
from orpo_exp.errors import EXIT_INTERRUPTED, Interrupted, OrpoError
from orpo_exp.folder import FORMAT_VERSION, SWEEP_FILE, RunFolder, read_versioned
from orpo_exp.lock import claim
from orpo_exp.paths import make_folder, write_json
from orpo_exp.report.ranking import merit
from orpo_exp.report.task import write_sweep_report
from orpo_exp.sweep.space import Point, Space

_OF_THE_SWEEP = ("sweep", "run_dir", "hydra", "distributed")  # No part of a trial on its own.


class Outcome(NamedTuple):
    """What a trial's process tells the sweep."""

    exit_status: int
    message: str = ""


class TrialSweeper(Sweeper):
    def __init__(self, params: Any, trials: int | None, seed: int) -> None:
        if not (trials is None or (isinstance(trials, int) and trials > 0)):
            raise OrpoError(f"hydra.sweeper.trials={trials} is not valid. Use 1 or more, or null.")
        self.params, self.searched, self.seed = params or {}, trials, seed

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self.loader, self.master = hydra_context.config_loader, config
        self.starter = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        lines = [*(f"{key}={values}" for key, values in self.params.items()), *arguments]
        self.space = Space(OverridesParser.create(self.loader).parse_overrides(lines))
        first = [self.space.suggest([], self.seed)] if self.searched else self.space.grid()
        config = self._any_valid_config(first)
        hosts.join(config.distributed, config.needs_devices)
        with stopping.deferred(hosts.count() > 1), hosts.together(), claim(config.run_dir) as path:
            hosts.require_same({"the swept values": first, "hydra.sweeper.trials": self.searched})
            self.path, self.record = path, hosts.on_main(lambda: _open_record(path))
            try:
                outcomes = self._search(self.searched) if self.searched else self._launch(first)
            finally:
                _remove_if_empty(self.master.hydra.sweep.dir)
            if hosts.is_main():
                write_sweep_report(path)
        failed = sum(outcome.exit_status != 0 for outcome in outcomes)
        say(f"\n{len(outcomes) - failed} of {len(outcomes)} trials finished.")
        if failed:
            raise OrpoError(f"{failed} trial(s) diverged or failed. Their errors are above.")

    def _any_valid_config(self, points: list[Point]) -> Any:
        """A bad value fails its own trial. One that all trials share refuses the sweep."""
        refusals = []
        for point in points:
            try:
                return to_config(self._compose(self._overrides(point)))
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
            outcomes += self._run([trial])
            folder = self.path / trial["name"]
            results.append((point, hosts.on_main(lambda: merit(RunFolder(folder)))))  # noqa: B023
        return outcomes

    def _launch(self, points: list[Point]) -> list[Outcome]:
        known = {frozenset(trial["swept"].items()): trial for trial in self.record["trials"]}
        return self._run([known.get(frozenset(p.items())) or self._add(p) for p in points])

    def _add(self, point: Point) -> dict[str, Any]:
        self.record["trials"].append(
            {"name": f"trial_{len(self.record['trials'])}", "swept": point}
        )
        return self.record["trials"][-1]

    def _run(self, trials: list[dict[str, Any]]) -> list[Outcome]:
        jobs = []
        for trial in trials:
            folder, overrides = self.path / trial["name"], self._overrides(trial["swept"])
            label = " ".join(f"{key}={value}" for key, value in trial["swept"].items())
            about = {"group": self.record["group"], "label": label or trial["name"]}
            jobs.append([*overrides, f"run_dir={quote(str(folder))}"])
            jobs[-1] += [f"+hydra.sweeper.trial.{key}={quote(text)}" for key, text in about.items()]
            trial["command"] = self._command(overrides)
        hosts.on_main(lambda: write_json(self.path / SWEEP_FILE, self.record))
        first_number = self.record["trials"].index(trials[0])
        outcomes = [result.return_value for result in self.starter.launch(jobs, first_number)]
        for outcome in outcomes:
            if outcome.exit_status == EXIT_INTERRUPTED:
                raise Interrupted("The sweep is stopped. The same command and run_dir resume it.")
        for trial, outcome in zip(trials, outcomes, strict=True):
            if outcome.exit_status and hosts.is_main():
                _mark_failed(self.path / trial["name"], outcome.message)
        return outcomes

    def _overrides(self, point: Point) -> list[str]:
        fixed = [line for line in self.space.fixed if not line.startswith("run_dir=")]
        return [*fixed, *(f"{key}={value}" for key, value in point.items())]

    def _compose(self, overrides: list[str]) -> DictConfig:
        run_dir = f"run_dir={quote(str(self.master.run_dir))}"
        composed = self.loader.load_sweep_config(self.master, [*overrides, run_dir])
        return OmegaConf.masked_copy(composed, [key for key in composed if key != "hydra"])

    def _command(self, overrides: list[str]) -> str:
        """What runs this trial alone. A sweep's file can set other keys too, so we compare."""
        alone = [line for line in overrides if not line.lstrip("+~").startswith(_OF_THE_SWEEP)]
        if self.master.hydra.runtime.choices.get("sweep"):
            wanted, found = (
                flatten_dict(OmegaConf.to_container(self._compose(lines), resolve=True), sep=".")
                for lines in (overrides, alone)
            )
            differing = [key for key in wanted if key not in found or found[key] != wanted[key]]
            kept = [key for key in differing if not key.startswith(_OF_THE_SWEEP)]
            alone += [f"{'' if key in found else '+'}{key}={spell(wanted[key])}" for key in kept]
        sources = self.master.hydra.runtime.config_sources
        flags = [f"--config-dir={s.path}" for s in sources if s.provider == "command-line"]
        return shlex.join(["python", "-m", "orpo_exp", *flags, *map(as_typed, alone)])


def _open_record(path: Path) -> dict[str, Any]:
    if (path / "summary.json").exists():
        raise OrpoError(f"run_dir {path} holds a single job, not a sweep. Choose another run_dir.")
    new = {"format_version": FORMAT_VERSION, "group": f"{path.name}-{secrets.token_hex(2)}"}
    return read_versioned(path / SWEEP_FILE) or new | {"trials": []}


def _mark_failed(path: Path, message: str) -> None:
    """For a trial that was refused before it began. Any other has its own summary."""
    if not (folder := RunFolder(path)).holds_training:
        make_folder(path)
        folder.start_summary("train", status="failed", error=message)


def _remove_if_empty(folder: str) -> None:
    for inner, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(inner)
