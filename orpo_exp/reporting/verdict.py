"""What a leaderboard comes to, in plain words. The terminal, the page and W&B all say this."""

from collections.abc import Iterator
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

from orpo_exp.reporting.metric import BY_GAIN, Metric
from orpo_exp.reporting.ranking import Leaderboard, Setting, Standing
from orpo_exp.reporting.regressions import changes
from orpo_exp.reporting.statistics import LEVEL
from orpo_exp.storage.summary import Status

_NAMED = 5  # Of a list of trials.


class Verdict(NamedTuple):
    headline: str
    reasons: list[str]
    is_gain: bool = False

    def __str__(self) -> str:
        return " ".join([self.headline, *self.reasons])


def verdict(board: Leaderboard) -> Verdict:
    best = board.settings[0]
    if not best.rank:
        return Verdict(_why_unranked(board), [])
    if not best.sound:
        return _of_broken(board)
    first, name, test = best.runs[0], _name(board, best), on_test_set(board)
    is_gain = test["beats_start"] if test else None
    is_gain = bool(best.beats_start if is_gain is None else is_gain)
    others = [setting for setting in board.rivals if setting.beats_start]
    doubt = _doubt(board)
    if is_gain:
        headline = f"{name} beats the starting model{', but is no clear winner' * bool(doubt)}."
    elif first.summary.split.eval_was_trained_on and test is None:
        headline = "There is no verdict, because the evaluation's prompts were trained on."
    elif best.beats_start:
        headline = f"The gain of {name} did not hold up on the test set."
    elif others:
        headline = f"{name} ranks first, but can't be told from the starting model."
    elif best.beats_start is None:
        headline = f"{name} ranks first, with no paired scores from step 0 to test it on."
    elif len(board.settings) == 1:
        headline = f"{name} does not clearly beat the starting model."
    else:
        unit = "setting" if board.has_seeds else "trial"
        headline = f"No {unit} beats the starting model by more than chance."
    reasons = [*_of_test(board, test), *_of_settings(board, doubt), *_of_held_out(board)]
    if others and not best.beats_start:
        reasons.append(f"On held-out data, {_labels(others)} did better than chance explains.")
    for change in changes(best.runs):
        if change.is_regression:
            reasons.append(f"It got worse at {change}.")
    if broken := [setting for setting in board.settings if not setting.sound]:
        reasons.append(f"Not sound, and so out of the race: {_labels(broken)}.")
    if best.standings[0].looping:
        reasons.append("Its sample answers loop, so read them first.")
    return Verdict(headline, reasons, is_gain)


def is_clear(board: Leaderboard) -> bool:
    """Whether the first setting is ahead of every other by more than chance."""
    return bool(board.winners and board.rivals) and not _doubt(board)


def _name(board: Leaderboard, setting: Setting) -> str:
    return (setting.label or "The setting") if board.has_seeds else setting.runs[0].name


def _of_broken(board: Leaderboard) -> Verdict:
    best = board.settings[0]
    if len(board.standings) == 1:
        run = best.runs[0]
        return Verdict(f"{run.name} is not sound.", [run.folder.breakage(run.step or 0) or ""])
    reasons = [f"With {_labels([best])}, {'; '.join(best.faults)}."]
    reasons.append("Try lower rates, or if answers only grew, a higher generate.max_tokens.")
    return Verdict("No setting is sound, so there is no winner.", reasons)


def _doubt(board: Leaderboard) -> str | None:
    """Why the first setting can't be called the best."""
    best, doubts = board.settings[0], []
    if tied := [setting for setting in board.rivals if setting.tied_with_best]:
        doubts.append(f"{_labels([best])} can't be told apart from {_labels(tied)}.")
    if board.compares_losses:
        leader = max([best, *board.rivals], key=lambda own: own.mean_of(Metric(BY_GAIN)) or 0)
        if leader.runs[0].config["loss.name"] != best.runs[0].config["loss.name"]:
            doubts.append(
                f"By likelihood {_labels([best])} leads, and by gain over the start "
                f"{_labels([leader])} does. A judge would settle it."
            )
    return " ".join(doubts) or None


def _of_settings(board: Leaderboard, doubt: str | None) -> Iterator[str]:
    best, show = board.settings[0], board.metric.show
    if doubt:
        yield f"There is no clear winner: {doubt}"
    elif board.rivals:
        yield f"The best setting is {_labels([best])}."
    elif len(board.settings) == 1 and board.has_seeds:
        yield "The trials repeat one setting, and no seed is a better one."
    elif best.label:
        yield f"Only {best.label} is left to rank."
    if board.has_seeds:
        span = " ({} to {})".format(*map(show, best.interval[1:])) if best.interval else ""
        figure = f"{board.metric.title} is {show(best.mean)}{span}"
        yield f"Over {len(best.values)} seed(s), its {figure}."


def on_test_set(board: Leaderboard) -> dict[str, Any] | None:
    """The winning setting's, over its seeds, as `sweep.json` has it."""
    tested = {run: run.test for run in board.winners if run.test}
    if not tested:
        return None
    first, (before, _) = next(iter(tested.items()))
    ends = [after for _, after in tested.values()]
    chance = board.metric.chance_of_lead(ends, [before])
    uses = sum(any(s.run.summary.test for s in setting.standings) for setting in board.settings)
    known = [k for k in ends[0].metrics if all(isinstance(x.metrics.get(k), Real) for x in ends)]
    return {
        "trial": first.name,
        "trials": [run.name for run in tested],
        "examples": first.summary.split.test,
        "winner": {key: fmean(end.metrics[key] for end in ends) for key in known},
        "start": before.metrics,
        "beats_start": None if chance is None else chance < LEVEL / 2 / uses,
        "uses": uses,
    }


def change_of(board: Leaderboard, before: float | None, after: float | None) -> str:
    show, title = board.metric.show, board.metric.title
    if before is None:
        return f"{title} is {show(after) or 'unknown'}"
    return f"{title} went from {show(before)} to {show(after)}"


def _of_test(board: Leaderboard, test: dict[str, Any] | None) -> Iterator[str]:
    if test is None:
        return
    change = change_of(board, *(test[who].get(board.metric.name) for who in ("start", "winner")))
    chance = {True: ", which is more than chance", False: ", which is no clear gain", None: ""}
    yield (
        f"On the test set, {test['examples']:,} examples that no choice has seen, "
        f"its {change}{chance[test['beats_start']]}."
    )
    if test["uses"] > 1:
        yield f"The test set has now scored {test['uses']} settings, which that allows for."


def _of_held_out(board: Leaderboard) -> Iterator[str]:
    first = board.settings[0].runs[0]
    before = next((figures.value for run, figures in board.starts if run is first), None)
    change = change_of(board, before, board.settings[0].mean)
    if first.summary.split.eval_was_trained_on:
        yield f"On prompts that it was trained on, its {change}."
    elif len(board.settings) == 1:
        yield f"On held-out data, its {change}."
    else:
        yield f"On the held-out data that ranked it first, and so flatters it, {change}."
        if first.step and not first.config.get("data.test_fraction"):
            yield "data.test_fraction would keep prompts back for a fair figure."


def _labels(settings: list[Setting]) -> str:
    names = [setting.label or setting.standings[0].run.name for setting in settings]
    rest = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def _why_unranked(board: Leaderboard) -> str:
    finished = [s.run for s in board.standings if s.run.status == Status.FINISHED]
    if not finished:
        return "Can't rank: no trial has finished."
    if board.metric.is_of_pairs and any(run.after for run in finished):
        return "Can't rank: the trials share no held-out pair. Give all of them one data.eval_path."
    return cannot_rank(board.metric.name, finished[0].held_out)


def cannot_rank(name: str, metrics: dict[str, Any]) -> str:
    known = [key for key in metrics if key not in ("step", "split", "rung")]
    if not known:
        return "Can't rank: no pairs are held out. Raise data.eval_fraction, or set data.eval_path."
    return (
        f"Can't rank: there is no held-out {name}. hydra.sweeper.rank_by takes {', '.join(known)}."
    )


def notes(board: Leaderboard) -> list[str]:
    """On how to read the leaderboard."""
    metric, ranked = board.metric, board.ranked
    if not ranked:
        return []
    lowest = "the lowest " if metric.sign < 0 else ""
    where = f"{board.pairs} held-out pairs" if metric.is_of_pairs else "held-out data"
    if ranked[0].run.summary.split.eval_was_trained_on:
        return [f"Ranked by {lowest}{metric.title} on prompts that were trained on."]
    found = [f"Ranked by {lowest}{metric.title} on {where}, and then by the log-odds margin."]
    if board.has_seeds:
        found.append("A setting's figures, intervals and tests are over its prompts and its seeds.")
    if metric.name == "loss" or metric.name.startswith("rewards/"):
        found.append(
            f"{metric.name} depends on the loss and on loss.beta, so compare like with like."
        )
    if metric.tested != metric:
        found.append(
            f"{metric.name} has no value for each pair, so the tests use {metric.tested.name}."
        )
    if metric.is_of_pairs and any(len(s.run.after) != board.pairs for s in ranked):
        found.append("The trials held out different rows, so only those that all have are counted.")
    if board.compares_losses:
        found.append(
            "Accuracy by likelihood is SimPO's own reward, and accuracy by gain over the start is "
            "DPO's, so a loss wins only if it leads by both."
        )
    if any(setting.tied_with_best for setting in board.rivals):
        found.append(f"More held-out {metric.unit} or more seeds could separate the tied settings.")
    if not any(standing.run.end.answers for standing in ranked) and ranked[0].run.step:
        found.append("No answers were sampled, so a broken model would pass for sound.")
    if fallen := [standing for standing in ranked if standing.chosen_fell]:
        found.append(
            f"In {_names(fallen)}, chosen answers became clearly less likely than at step 0. "
            "Read the sample answers before you trust the accuracy."
        )
    if looping := [standing for standing in ranked if standing.looping]:
        found.append(f"In {_names(looping)}, sample answers loop, which accuracy doesn't show.")
    if pruned := sum(standing.run.status == Status.PRUNED for standing in board.standings):
        found.append(f"{pruned} trial(s) were pruned, and have the figures of their last step.")
    return found


def _names(standings: list[Standing]) -> str:
    rest = len(standings) - _NAMED
    return ", ".join(s.run.name for s in standings[:_NAMED]) + f" and {rest} more" * (rest > 0)
