"""The leaderboard: who is ahead, and by more than chance or not."""

from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import numpy as np

from orpo_exp.reporting import seeds, statistics
from orpo_exp.reporting.findings import chosen_fell, loops
from orpo_exp.reporting.metric import ACCURACY, REWARD, Metric
from orpo_exp.reporting.runs import SEED, Evidence, PairKey, Run, logps, prompts_of
from orpo_exp.reporting.statistics import LEVEL, Estimate
from orpo_exp.storage.score_lines import log_odds, weights_of
from orpo_exp.storage.summary import Status

SCORED = (Status.FINISHED, Status.PRUNED, Status.PAUSED)
# One-sided. A best setting must pass it against every other, so it needs no division by their
# number (Hung and Fithian, 2019). It is below 2.5%, since a few seeds make the test approximate.
_LEAD_LEVEL = 0.02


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
    """Trials that differ in their seed alone. Settings are what a sweep compares."""

    standings: list[Standing]  # Best first.
    label: str = ""
    rank: int | None = None
    interval: Estimate | None = None
    beats_start: bool | None = None  # None where there is nothing to test.
    tied_with_best: bool = False

    @property
    def runs(self) -> list[Run]:
        """Those that have a rank."""
        return [standing.run for standing in self.standings if standing.rank]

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

    @property
    def faults(self) -> list[str]:
        """A setting that broke with one seed may break with the next."""
        scored = (s.run for s in self.standings if s.run.status in SCORED)
        return next((run.faults for run in scored if run.faults), [])

    @property
    def sound(self) -> bool:
        return not self.faults

    def mean_of(self, metric: Metric) -> float | None:
        if not self.runs:
            return None
        values, sizes = metric.by_prompt([run.end for run in self.runs])
        return float(values.mean(axis=0).sum() / sizes.sum()) if len(sizes) else None


@dataclass
class Leaderboard:
    settings: list[Setting]  # Best first, and then those that have no rank.
    standings: list[Standing]  # The same for the trials.
    metric: Metric
    starts: list[tuple[Run, Figures]]  # Each starting model, by a run that began from it.
    pairs: int  # How many all ranked runs held out.
    has_seeds: bool

    @property
    def winners(self) -> list[Run]:
        """The trials of the first setting, if that is sound."""
        return self.settings[0].runs if self.settings[0].sound else []

    @property
    def winner(self) -> Run | None:
        return next(iter(self.winners), None)

    @property
    def ranked(self) -> list[Standing]:
        return [standing for standing in self.standings if standing.rank]

    @property
    def rivals(self) -> list[Setting]:
        """The sound settings that were ranked after the first."""
        return [setting for setting in self.settings[1:] if setting.rank and setting.sound]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for s in self.standings for key in s.run.swept))

    @property
    def setting_keys(self) -> list[str]:
        return [key for key in self.keys if key.lstrip("+") != SEED]

    @property
    def compares_losses(self) -> bool:
        """By accuracy, which some losses train for more directly than others."""
        losses = {standing.run.config.get("loss.name") for standing in self.ranked}
        return len(losses) > 1 and self.metric.name == ACCURACY


def default_metric(runs: list[Run]) -> Metric:
    """A judge's verdict favours no loss. A lone run is tested on its pairs, which are more."""
    scored = [run.held_out for run in runs if run.status in SCORED and run.held_out]
    is_judged = any(REWARD in own or "answers/unjudged" in own for own in scored)
    has_pairs = any(ACCURACY in own for own in scored)
    return Metric(REWARD if is_judged and (len(runs) > 1 or not has_pairs) else ACCURACY)


def rank(runs: list[Run], metric: Metric | None = None) -> Leaderboard:
    metric = metric or default_metric(runs)
    has_seeds = any(key.lstrip("+") == SEED for run in runs for key in run.swept)
    standings = [Standing(run, chosen_fell=chosen_fell(run)) for run in runs]
    finished = [run for run in runs if run.status == Status.FINISHED and run.after]
    shared = [k for run in finished[:1] for k in run.after if all(k in o.after for o in finished)]
    tries = sum(map(_tries, runs))
    for standing in (s for s in standings if s.run.status in SCORED):
        run = standing.run
        standing.figures = _figures(run.end, shared, metric, run in finished)
        if _can_test(run) and len(gains := metric.gains(run.start, run.end)):
            standing.beats_start = statistics.is_gain(gains, tries)

    def merit(standing: Standing) -> tuple[float, float]:
        value, margin = standing.figures.value, standing.figures.margin or 0.0
        return (-float("inf"), 0.0) if value is None else (metric.sign * value, margin)

    def is_ranked(standing: Standing) -> bool:
        return standing.run.status == Status.FINISHED and standing.figures.value is not None

    def setting_merit(setting: Setting) -> tuple[Any, ...]:
        """A setting that some seeds didn't survive comes after the sound ones that all did."""
        merits = [merit(s) for s in setting.standings if is_ranked(s)]
        is_whole = len(merits) == len(setting.standings)
        return setting.sound, is_whole, *map(fmean, zip(*merits, strict=True))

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
    settings = _settings(ranked + rest, has_seeds)
    _test_settings(settings, metric)
    return Leaderboard(settings, ranked + rest, metric, starts, len(shared), has_seeds)


def _test_settings(settings: list[Setting], metric: Metric) -> None:
    ranked = [setting for setting in settings if setting.runs]
    tries = sum(max(_tries(s.run) for s in setting.standings) for setting in settings)
    ends = [[run.end for run in setting.runs] for setting in ranked]
    tables = [metric.by_prompt(own) for own in ends]
    sound = [x for (x, _), setting in zip(tables, ranked, strict=True) if setting.sound and x.size]
    pooled = seeds.seed_spread(sound)
    for place, (setting, own, table) in enumerate(zip(ranked, ends, tables, strict=True), 1):
        first, setting.rank = setting.runs[0], place
        setting.interval = _interval(setting, metric, *table)
        if _can_test(first) and (chance := metric.chance_of_lead(own, [first.start])) is not None:
            setting.beats_start = chance < LEVEL / 2 / tries
        chances = (metric.chance_of_lead(*x, pooled) for x in ((ends[0], own), (own, ends[0])))
        differs = any(chance is not None and chance < _LEAD_LEVEL for chance in chances)
        setting.tied_with_best = not differs or first.summary.split.eval_was_trained_on


def _interval(
    setting: Setting, metric: Metric, values: np.ndarray, sizes: np.ndarray
) -> Estimate | None:
    mean, each = setting.mean or 0.0, np.array(setting.values)
    if metric.tested != metric or not values.size:  # Only the seeds are known to vary.
        return statistics.mean(each, range(len(each))) if len(each) > 1 else None
    if metric.name == ACCURACY and (len(each) == 1 or mean in (0, 1)):
        return setting.standings[0].figures.accuracy
    found = seeds.interval(values, sizes)
    low, high = (mean + bound - found.value for bound in found[1:])
    return (
        Estimate(mean, max(low, 0), min(high, 1)) if metric.is_share else Estimate(mean, low, high)
    )


def _can_test(run: Run) -> bool:
    return bool(run.step) and not run.summary.split.eval_was_trained_on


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
        is_known = keys and all(key in values for key in keys)
        figures.value = fmean([values[key] for key in keys], weights) if is_known else None
    elif metric.name != ACCURACY and metric.merit(evidence.metrics):
        figures.value = evidence.metrics[metric.name]
    return figures


def _settings(standings: list[Standing], has_seeds: bool) -> list[Setting]:
    groups: dict[Any, list[Standing]] = {}
    for standing in standings:
        groups.setdefault(standing.run.setting if has_seeds else standing.run, []).append(standing)
    labels = (group[0].run.setting_label for group in groups.values())
    return list(map(Setting, groups.values(), labels))
