"""Runs a sweep's trials through Hydra's launcher, rung by rung, and ends with its report."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig

from orpo_exp.config.settings import Config
from orpo_exp.console import say
from orpo_exp.errors import OrpoError
from orpo_exp.jobs.dispatch import check_code, join_hosts
from orpo_exp.parallel import hosts, stopping
from orpo_exp.reporting.metric import Metric
from orpo_exp.reporting.verdict import on_test_set
from orpo_exp.reporting.write import sweep_board, write_run_report, write_sweep_report
from orpo_exp.storage.lock import claim
from orpo_exp.storage.memo import MEMO_FOLDER
from orpo_exp.storage.paths import remove_folder
from orpo_exp.storage.run_folder import RunFolder, open_trial
from orpo_exp.storage.summary import Status
from orpo_exp.sweeps import disk, halving
from orpo_exp.sweeps.composer import Composer
from orpo_exp.sweeps.halving import Rung
from orpo_exp.sweeps.options import Options
from orpo_exp.sweeps.record import is_same
from orpo_exp.sweeps.space import Point, Space, is_seed
from orpo_exp.sweeps.trials import Entry, Trials

_ENDED = (Status.FINISHED, Status.DIVERGED)
_WORST = -1e9  # For a search, the merit of a setting that failed.


class TrialsFailed(OrpoError):
    """The sweep ran to its end, and its report is written."""

    def __init__(self, path: Path, finished: int, failed: int) -> None:
        super().__init__(f"{failed} trial(s) diverged or failed. Their errors are above.")
        self.path, self.finished = path, finished


Seeds = list[Entry]  # The trials of one setting.


class TrialSweeper(Sweeper):
    def __init__(self, **keys: Any) -> None:
        self.options = Options(**keys)

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self.loader, self.master = hydra_context.config_loader, config
        self.runner = task_function
        self.starter = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )
        self.is_parallel = config.hydra.runtime.choices.get("hydra/launcher") != "basic"
        self.cut: set[str] = set()

    def sweep(self, arguments: list[str]) -> Path:
        options = self.options
        lines = [*(f"{key}={values}" for key, values in (options.params or {}).items()), *arguments]
        space = self.space = Space(OverridesParser.create(self.loader).parse_overrides(lines))
        self.composer = Composer(self.loader, self.master, space.fixed)
        first = space.repeats(space.suggest([], options.seed)) if options.trials else space.grid()
        configs = self._valid_configs(first)
        join_hosts(configs[0])
        with (
            stopping.deferred(hosts.count() > 1),
            hosts.together("sweep done"),
            claim(configs[0].run_dir) as path,
        ):
            keys = {f"hydra.sweeper.{k}": v for k, v in vars(options).items() if k != "params"}
            hosts.require_same("sweeps compared", {"the swept values": first} | keys)
            self.path, self.trials = path, Trials(path, self.composer, self.starter, self.runner)
            try:
                self._compete(first, configs)
                self._conclude()
            finally:
                _remove_if_empty(self.master.hydra.sweep.dir)
        failed = sum(outcome.exit_status != 0 for outcome in self.trials.outcomes.values())
        pruned = sum(
            open_trial(path / name).summary.status == Status.PRUNED
            for name in self.cut
            if not self.trials.outcomes[name].exit_status
        )
        finished = len(self.trials.outcomes) - failed - pruned
        others = f", and {pruned} were pruned" * bool(pruned)
        say(f"\n{finished} of {len(self.trials.outcomes)} trials finished{others}.")
        if failed:
            raise TrialsFailed(path, finished, failed)
        return path

    def _valid_configs(self, points: list[Point]) -> list[Config]:
        """A bad value fails its own trial. One that all trials share refuses the sweep."""
        configs, refusals = [], []
        for point in points:
            try:
                check_code(config := self.composer.config(point))
                self.options.check(config)
                configs.append(config)
            except OrpoError as refusal:
                refusals.append(refusal)
        if not configs:
            raise refusals[0]
        return configs

    def _compete(self, first: list[Point], configs: list[Config]) -> None:
        """Without halving, there is one stage, and it runs to the end."""
        searched = self.options.trials
        alive = [] if searched else self._grid(first)
        count = searched or len(alive)
        rungs, seeds = halving.rungs(count, self.options.halving), len(first) // (len(alive) or 1)
        room = partial(self._check_room, configs * (searched or 1), seeds, rungs)
        hosts.on_main("disk checked", room)
        # A sweep that is resumed keeps its ranking, unless the command names another.
        began_with = None if self.options.rank_by else self.trials.record.get("rank_by")
        self.metric = Metric(began_with or self.options.metric_for(configs[0]))
        self.trials.record["rank_by"] = self.metric.typed
        for stage, rung in enumerate([*rungs, None]):
            is_search, done = searched and not stage, list[Seeds]()
            total = count * seeds if is_search else sum(map(len, alive))
            if rungs:
                until = f"{rung.share} of their steps" if rung else "the end"
                say(f"\nStage {stage + 1} of {len(rungs) + 1}: {total} trial(s) train to {until}.")
            for batch in self._search(count, rung) if is_search else self._batches(alive):
                entries = [entry for setting in batch for entry in setting]
                self.trials.run(
                    entries, sum(map(len, done)), total, rung=rung.share if rung else ""
                )
                done += batch
                self.cut.update(hosts.on_main("trials cut", partial(self._cut, done, rung)))
            alive = [setting for setting in done if setting[0].name not in self.cut]

    def _batches(self, settings: list[Seeds]) -> list[list[Seeds]]:
        """Where settings run in turn anyway, a loser's weights go before the next one starts."""
        if self.options.keep == "best" and not self.is_parallel:
            return [[setting] for setting in settings]
        return [settings] if settings else []

    def _grid(self, points: list[Point]) -> list[Seeds]:
        settings: dict[Any, Seeds] = {}
        taken: set[str] = set()
        for point in points:
            key = tuple(value for name, value in point.items() if not is_seed(name))
            settings.setdefault(key, []).append(self.trials.entry(point, taken))
        return list(settings.values())

    def _search(self, count: int, rung: Rung | None) -> Iterator[list[Seeds]]:
        """Each setting follows from the results of those before it, at the first rung if any."""
        space, results, taken = self.space, list[tuple[Point, float]](), set[str]()
        earlier = [
            trial
            for trial in self.trials.record["trials"]
            if (point := trial["point"]).keys() == space.swept.keys()
            if is_same(trial, point, self.composer.settings(point), self.composer.typed_keys(point))
        ]
        for _ in range(count):
            if known := next((trial for trial in earlier if trial["name"] not in taken), None):
                picked = {key: known["point"][key] for key in space.searched}
            else:
                picked = space.suggest(results, self.options.seed)
            setting = [self.trials.entry(point, taken) for point in space.repeats(picked)]
            taken |= {known["name"]} if known else set()
            yield [setting]
            results.append((picked, hosts.on_main("ranked", partial(self._merit, setting, rung))))

    def _merit(self, setting: Seeds, rung: Rung | None) -> float:
        found = halving.merit(
            self.trials.summaries(setting), rung.share if rung else None, self.metric
        )
        if found is None:
            return _WORST
        is_sound, value, margin = found
        return value + 1e-6 * math.tanh(margin / 10) + (0 if is_sound else _WORST / 1000)

    def _cut(self, done: list[Seeds], rung: Rung | None) -> list[str]:
        """The names of the trials that go no further."""
        if rung is None:
            self._remove_losers(is_last=False)
            return []
        places = halving.losers(list(map(self.trials.summaries, done)), rung, self.metric)
        entries = [entry for at in places for entry in done[at] if entry.name not in self.cut]
        for entry in entries:
            folder = open_trial(self.path / entry.name)
            if self.trials.outcomes[entry.name].exit_status or folder.summary.status in _ENDED:
                continue
            if folder.summary.status != Status.PRUNED:
                say(f"{entry.name} is pruned.")
                self._prune(entry, folder)
            if self.options.keep == "best":
                disk.remove_weights(folder)
        return [entry.name for entry in entries]

    def _prune(self, entry: Entry, folder: RunFolder) -> None:
        from orpo_exp.jobs.recording import prune

        prune(folder, self.composer.config(entry.point).tracker, self.trials.place(entry))
        if self.options.keep == "all":
            write_run_report(folder)

    def _remove_losers(self, is_last: bool) -> None:
        is_refused = all(outcome.exit_status for outcome in self.trials.outcomes.values())
        if self.options.keep == "best" and not is_refused:
            disk.remove_losers(sweep_board(self.path), is_last)

    def _check_room(self, configs: list[Config], seeds: int, rungs: list[Rung]) -> None:
        sizes = []
        for config in (config for config in configs if config.job_kind.is_run):
            with suppress(OrpoError):  # The trial will say what is wrong with its model.
                sizes.append(disk.trial_size(config))
        if sizes:
            disk.check_room(self.path, sizes, seeds, rungs, self.options.keep, self.is_parallel)

    def _conclude(self) -> None:
        """Scores the winning setting's seeds on the test set, and writes the report."""
        trials, names = self.trials, hosts.on_main("winner found", self._untested_winners)
        names = [x for x in names if x in trials.entries and not trials.outcomes[x].exit_status]
        if names:
            trials.run([trials.entries[name] for name in names], 0, len(names), is_tested=True)
        if hosts.is_main():
            self._remove_losers(is_last=True)
            remove_folder(self.path / MEMO_FOLDER)
            test = on_test_set(board := write_sweep_report(self.path))
            self.trials.record["winner"] = sorted(run.name for run in board.winners)
            self.trials.record.pop("test", None)
            self.trials.record |= {"test": test} if test else {}
        self.trials.write_record()

    def _untested_winners(self) -> list[str]:
        return [
            run.name
            for run in sweep_board(self.path).winners
            if run.summary.split.test and run.summary.is_training_run
            if not (run.summary.test or run.summary.weights_removed)
        ]


def _remove_if_empty(folder: str) -> None:
    for inner, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(inner)
