"""The leaderboard: who is ahead, and by more than chance or not."""

from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import numpy as np

from orpo_exp.reporting import statistics
from orpo_exp.reporting.findings import chosen_fell, loops
from orpo_exp.reporting.metric import ACCURACY, Metric
from orpo_exp.reporting.runs import SEED, Evidence, PairKey, Run, logps, prompts_of
from orpo_exp.reporting.statistics import Estimate
from orpo_exp.storage.score_lines import log_odds, weights_of
from orpo_exp.storage.summary import Status

SCORED = (Status.FINISHED, Status.PRUNED, Status.PAUSED)


@dataclass
class Figures:
    accuracy: Estimate | None = None
    margin: float | None = None
    value: float | None = None  # Of the metric that ranks.


@dataclass
class Standing:
    run: Run
    figures: Figures = field(default_factory=Figures)
    rank: int | None = None
    tied_with_best: bool = False
    beats_start: bool | None = None  # None where there is nothing to test.
    chosen_fell: bool = False

    @property
    def looping(self) -> bool:
        return loops(self.run.held_out)


@dataclass
class Setting:
    """Trials that differ in their seed alone."""

    standings: list[Standing]

    @property
    def values(self) -> list[float]:
        found = (s.figures.value for s in self.standings if s.rank or self.status == Status.PRUNED)
        return [value for value in found if value is not None]

    @property
    def status(self) -> Status:
        """That of its trial that did worst."""
        return self.standings[-1].run.status

    @property
    def mean(self) -> float | None:
        return fmean(self.values) if self.values else None

    @property
    def sd(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None


@dataclass
class Leaderboard:
    standings: list[Standing]  # Best first, and then those that have no rank.
    metric: Metric
    starts: list[tuple[Run, Figures]]  # Each starting model, by a run that began from it.
    pairs: int  # How many all ranked runs held out.
    has_seeds: bool

    @property
    def winner(self) -> Run | None:
        return self.standings[0].run if self.standings[0].rank else None

    @property
    def ranked(self) -> list[Standing]:
        return [standing for standing in self.standings if standing.rank]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for s in self.standings for key in s.run.swept))

    @property
    def setting_keys(self) -> list[str]:
        return [key for key in self.keys if key.lstrip("+") != SEED]

    @property
    def settings(self) -> list[Setting]:
        """Best first."""
        return _settings(self.standings, self.has_seeds)


def rank(runs: list[Run], metric: Metric = Metric()) -> Leaderboard:  # noqa: B008
    has_seeds = any(key.lstrip("+") == SEED for run in runs for key in run.swept)
    standings = [Standing(run, chosen_fell=chosen_fell(run)) for run in runs]
    finished = [run for run in runs if run.status == Status.FINISHED and run.after]
    shared = [k for run in finished[:1] for k in run.after if all(k in o.after for o in finished)]
    tries = sum(map(_tries, runs))
    for standing in (s for s in standings if s.run.status in SCORED):
        run = standing.run
        standing.figures = _figures(run.end, shared, metric, run in finished)
        is_held_out = not run.summary.split.eval_was_trained_on
        if is_held_out and run.step and len(gains := metric.gains(run.start, run.end)):
            standing.beats_start = statistics.is_gain(gains, tries)

    def merit(standing: Standing) -> tuple[float, float]:
        value, margin = standing.figures.value, standing.figures.margin or 0.0
        return (-float("inf"), 0.0) if value is None else (metric.sign * value, margin)

    def is_ranked(standing: Standing) -> bool:
        return standing.run.status == Status.FINISHED and standing.figures.value is not None

    def setting_merit(setting: Setting) -> tuple[Any, ...]:
        """A setting that some seeds didn't survive comes after those that all did."""
        merits = [merit(s) for s in setting.standings if is_ranked(s)]
        return len(merits) == len(setting.standings), *map(fmean, zip(*merits, strict=True))

    def progress(standing: Standing) -> tuple[Any, ...]:
        run = standing.run
        share = run.steps / (run.summary.total_steps or 1) * (run.status in SCORED)
        return run.status == Status.FINISHED, run.status in SCORED, share, merit(standing)

    settings = _settings(sorted(standings, key=merit, reverse=True), has_seeds)
    settings = [setting for setting in settings if any(map(is_ranked, setting.standings))]
    settings.sort(key=setting_merit, reverse=True)
    ranked = [s for setting in settings for s in setting.standings if is_ranked(s)]
    for place, standing in enumerate(ranked, 1):
        standing.rank = place
        gains = metric.gains(standing.run.end, ranked[0].run.end)
        differs = statistics.is_gain(gains) or statistics.is_gain(-gains)
        standing.tied_with_best = not differs or standing.run.summary.split.eval_was_trained_on
    rest = sorted((s for s in standings if not s.rank), key=progress, reverse=True)
    firsts = {s.run.summary.model.fingerprint: s.run for s in reversed(ranked) if s.run.step}
    starts = [(run, _figures(run.start, shared, metric, False)) for run in firsts.values()]
    return Leaderboard(ranked + rest, metric, starts, len(shared), has_seeds)


def _tries(run: Run) -> int:
    """A run whose step was picked on the held-out pairs had a try at each evaluation."""
    is_picked = run.config.get("export.step") == "best" or run.config.get("train.patience")
    return max(1, len(run.folder.evaluations()) - 1) if is_picked else 1


def _figures(evidence: Evidence, shared: list[PairKey], metric: Metric, is_strict: bool) -> Figures:
    """On the `shared` pairs. If it lacks some, on its own, unless `is_strict`."""
    has_all = is_strict or (shared and all(key in evidence.pairs for key in shared))
    keys, figures = shared if has_all else list(evidence.pairs), Figures()
    weights = weights_of(evidence.pairs[key] for key in keys)
    if keys:
        found, prompts = logps(evidence.pairs, keys), prompts_of(evidence.pairs, keys)
        figures.accuracy = statistics.share(found[:, 0] > found[:, 1], prompts, np.array(weights))
        figures.margin = fmean(log_odds(found), weights)
    if metric.is_of_pairs and (keys or evidence.pairs):
        values = metric.values(evidence)
        figures.value = fmean([values[key] for key in keys], weights) if keys else None
    elif metric.name != ACCURACY and metric.merit(evidence.metrics):
        figures.value = evidence.metrics[metric.name]
    return figures


def _settings(standings: list[Standing], has_seeds: bool) -> list[Setting]:
    groups: dict[Any, list[Standing]] = {}
    for standing in standings:
        groups.setdefault(standing.run.setting if has_seeds else standing.run, []).append(standing)
    return [Setting(group) for group in groups.values()]
