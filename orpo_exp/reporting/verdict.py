"""What a leaderboard comes to, in plain words. The terminal, the page and W&B all say this."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from orpo_exp.reporting import statistics
from orpo_exp.reporting.findings import says_nothing
from orpo_exp.reporting.metric import ACCURACY
from orpo_exp.reporting.ranking import Leaderboard, Standing
from orpo_exp.reporting.runs import Run
from orpo_exp.reporting.tables import swept_value
from orpo_exp.storage.summary import Status

_NAMED = 5  # Of a list of trials.


class Verdict(NamedTuple):
    headline: str
    reasons: list[str]
    is_gain: bool = False

    def __str__(self) -> str:
        return " ".join([self.headline, *self.reasons])


def verdict(board: Leaderboard) -> Verdict:
    if (winner := board.winner) is None:
        return Verdict(_why_unranked(board), [])
    best, test = board.standings[0], on_test_set(board)
    is_gain = test["beats_start"] if test else None
    is_gain = bool(best.beats_start if is_gain is None else is_gain)
    others = [standing for standing in board.standings if standing.beats_start]
    if is_gain:
        headline = f"{winner.name} beats the starting model."
    elif winner.summary.split.eval_was_trained_on and test is None:
        headline = "There is no verdict, because the evaluation's prompts were trained on."
    elif best.beats_start:
        headline = f"The gain of {winner.name} did not hold up on the test set."
    elif others:
        headline = f"{winner.name} ranks first, but can't be told from the starting model."
    elif best.beats_start is None:
        headline = f"{winner.name} ranks first, with no paired scores from step 0 to test it on."
    elif len(board.standings) == 1:
        headline = f"{winner.name} does not clearly beat the starting model."
    else:
        headline = "No trial beats the starting model by more than chance."
    reasons = [*_of_test(board, test), *_of_held_out(board, winner), *_of_setting(board, winner)]
    if others and not best.beats_start:
        reasons.append(f"On held-out data, {_names(others)} did better than chance explains.")
    reasons += ["Its sample answers loop, so read them first."] * best.looping
    reasons += ["Many of its sample answers are empty, so read them first."] * says_nothing(winner)
    return Verdict(headline, reasons, is_gain)


def on_test_set(board: Leaderboard) -> dict[str, Any] | None:
    """The winner's, as `sweep.json` has it."""
    if board.winner is None or board.winner.test is None:
        return None
    before, after = board.winner.test
    gains = board.metric.gains(before, after)
    uses = sum(bool(standing.run.summary.test) for standing in board.standings)
    return {
        "trial": board.winner.name,
        "examples": board.winner.summary.split.test,
        "winner": after.metrics,
        "start": before.metrics,
        "beats_start": statistics.is_gain(gains, uses) if len(gains) else None,
        "uses": uses,
    }


def _change(board: Leaderboard, before: float | None, after: float | None) -> str:
    show, title = board.metric.show, board.metric.title
    if before is None:
        return f"{title} is {show(after) or 'unknown'}"
    return f"{title} went from {show(before)} to {show(after)}"


def _of_test(board: Leaderboard, test: dict[str, Any] | None) -> Iterator[str]:
    if test is None:
        return
    change = _change(board, *(test[who].get(board.metric.name) for who in ("start", "winner")))
    chance = {True: ", which is more than chance", False: ", which is no clear gain", None: ""}
    yield (
        f"On the test set, {test['examples']:,} examples that no choice has seen, "
        f"{test['trial']}'s {change}{chance[test['beats_start']]}."
    )
    if test["uses"] > 1:
        yield f"The test set has now scored {test['uses']} models, which that allows for."


def _of_held_out(board: Leaderboard, winner: Run) -> Iterator[str]:
    before = next((figures.value for run, figures in board.starts if run is winner), None)
    change = _change(board, before, board.standings[0].figures.value)
    if winner.summary.split.eval_was_trained_on:
        yield f"On prompts that it was trained on, {winner.name}'s {change}."
        return
    if len(board.standings) == 1:
        yield f"On held-out data, its {change}."
        return
    yield f"On the held-out data that picked {winner.name}, and so flatters it, {change}."
    if winner.step and not winner.config.get("data.test_fraction"):
        yield "data.test_fraction would keep prompts back for a fair figure."


def _of_setting(board: Leaderboard, winner: Run) -> Iterator[str]:
    label = " ".join(f"{key}={swept_value(winner, key)}" for key in board.setting_keys)
    if not board.has_seeds:
        yield from [f"It has {label}."] * bool(label)
        return
    best, show = board.settings[0], board.metric.show
    spread = "" if best.sd is None else f", with a standard deviation of {show(best.sd)}"
    over = (
        f"Over {len(best.values)} seed(s), mean {board.metric.title} is {show(best.mean)}{spread}."
    )
    if len(board.settings) == 1:
        yield f"The trials repeat one setting, and no seed is a better one. {over}"
    else:
        yield f"The best setting is {label}. {over}"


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
    best, lowest = ranked[0].run.name, "the lowest " * (metric.sign < 0)
    where = f"{board.pairs} held-out pairs" if metric.is_of_pairs else "held-out data"
    if ranked[0].run.summary.split.eval_was_trained_on:
        return [f"Ranked by {lowest}{metric.title} on prompts that were trained on."]
    found = [f"Ranked by {lowest}{metric.title} on {where}, and then by the log-odds margin."]
    if board.has_seeds:
        found.append("A setting's trials stand together, by their mean.")
    if metric.name == "loss" or metric.name.startswith("rewards/"):
        found.append(
            f"{metric.name} depends on the loss and on loss.beta, so compare like with like."
        )
    if metric.tested != metric:
        found.append(f"{metric.name} has no value for each pair, so the tests use {ACCURACY}.")
    if metric.is_of_pairs and any(len(s.run.after) != board.pairs for s in ranked):
        found.append("The trials held out different rows, so only those that all have are counted.")
    if tied := [standing for standing in ranked[1:] if standing.tied_with_best]:
        found.append(
            f"{best} can't be told apart from {_names(tied)} on paired scores. "
            f"More held-out {metric.unit} could separate them."
        )
    elif len(ranked) > 1 and not board.has_seeds:
        found.append(f"{best} is ahead of every other finished trial by more than chance.")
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
