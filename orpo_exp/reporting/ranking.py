"""The leaderboard. Losses and rewards scale with beta, so it never looks at them."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from orpo_exp.reporting import statistics
from orpo_exp.reporting.findings import chosen_fell, loops
from orpo_exp.reporting.runs import Run, logps
from orpo_exp.reporting.statistics import Estimate
from orpo_exp.storage.paths import replacing
from orpo_exp.storage.run_folder import open_trial
from orpo_exp.storage.summary import Status

_LEFT_OUT = ("step", "split", "seconds", "pairs_per_second")


@dataclass
class Standing:
    run: Run
    rank: int | None = None
    accuracy: Estimate | None = None
    margin: float | None = None
    tied_with_best: bool = False
    chosen_fell: bool = False

    @property
    def looping(self) -> bool:
        return loops(self.run.held_out)


@dataclass
class Leaderboard:
    standings: list[Standing]  # Best first, and then those that have no rank.
    notes: list[str]

    @property
    def winner(self) -> Run | None:
        return self.standings[0].run if self.standings[0].rank else None

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for s in self.standings for key in s.run.swept))


def merit(path: Path) -> float:
    """The ranking as one number, for a search to raise."""
    run = Run(open_trial(path))
    if run.status != Status.FINISHED or "pair_accuracy" not in run.held_out:
        return -1.0
    return run.held_out["pair_accuracy"] + 1e-6 * math.tanh(run.held_out["log_odds_chosen"] / 10)


def rank(runs: list[Run]) -> Leaderboard:
    standings = [Standing(run, chosen_fell=chosen_fell(run)) for run in runs]
    ranked = [s for s in standings if s.run.status == Status.FINISHED and s.run.after]
    shared = [
        key for s in ranked[:1] for key in s.run.after if all(key in o.run.after for o in ranked)
    ]
    if not shared:
        return Leaderboard(sorted(standings, key=_is_unfinished), [_why_unranked(runs, ranked)])

    hits = {}
    for standing in ranked:
        found = logps(standing.run.after, shared)
        hits[standing.run] = found[:, 0] > found[:, 1]
        standing.accuracy = statistics.share(hits[standing.run])
        standing.margin = float(statistics.margins(found).mean())
    ranked.sort(key=lambda standing: (standing.accuracy, standing.margin), reverse=True)
    for place, standing in enumerate(ranked, 1):
        standing.rank = place
        is_apart = statistics.differ(hits[ranked[0].run], hits[standing.run])
        standing.tied_with_best = not is_apart
    rest = sorted((standing for standing in standings if not standing.rank), key=_is_unfinished)
    return Leaderboard(ranked + rest, _notes(ranked, len(shared)))


def _is_unfinished(standing: Standing) -> bool:
    return standing.run.status != Status.FINISHED


def _why_unranked(runs: list[Run], scored: list[Standing]) -> str:
    if scored:
        return "Can't rank: the trials share no held-out pair. Give all of them one data.eval_path."
    if any(run.status == Status.FINISHED for run in runs):
        return "Can't rank: no pairs are held out. Raise data.eval_fraction, or set data.eval_path."
    return "Can't rank: no trial has finished."


def _notes(ranked: list[Standing], pairs: int) -> list[str]:
    best = ranked[0].run.name
    notes = [f"Ranked by accuracy on {pairs} held-out pairs, and then by the log-odds margin."]
    if any(len(standing.run.after) != pairs for standing in ranked):
        notes.append("The trials held out different rows, so only those that all have are counted.")
    if tied := [standing.run.name for standing in ranked[1:] if standing.tied_with_best]:
        notes.append(
            f"{best} can't be told apart from {', '.join(tied)} on paired scores. "
            "More held-out pairs could separate them."
        )
    elif len(ranked) > 1:
        notes.append(f"{best} is ahead of every other trial by more than chance, on paired scores.")
    if fallen := [standing.run.name for standing in ranked if standing.chosen_fell]:
        notes.append(
            f"In {', '.join(fallen)}, chosen answers became clearly less likely than at step 0. "
            "Read the sample answers before you trust the accuracy."
        )
    if looping := [standing.run.name for standing in ranked if standing.looping]:
        notes.append(f"In {', '.join(looping)}, sample answers loop, which accuracy doesn't show.")
    return notes


def write_csv(board: Leaderboard, file: Path) -> None:
    rows = [
        as_row(standing, {key.lstrip("+"): swept_value(standing.run, key) for key in board.keys})
        for standing in board.standings
    ]
    write_rows(rows, file)


def write_rows(rows: list[dict[str, Any]], file: Path) -> None:
    with replacing(file) as stream:
        writer = csv.DictWriter(stream, list({key: None for row in rows for key in row}))
        writer.writeheader()
        writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)


def as_row(standing: Standing, swept: dict[str, Any]) -> dict[str, Any]:
    run, accuracy = standing.run, standing.accuracy or (None, None, None)
    row: dict[str, Any] = {"trial": run.name, "status": str(run.status)}
    row |= swept | {"rank": standing.rank}
    row |= zip(("pair_accuracy", "pair_accuracy_low", "pair_accuracy_high"), accuracy, strict=True)
    row |= {"log_odds_chosen": standing.margin, "tied_with_best": standing.tied_with_best}
    row |= {"chosen_fell": standing.chosen_fell, "looping": standing.looping}
    metrics = run.held_out if run.status == Status.FINISHED else {}
    row |= {name: n for name, n in metrics.items() if name not in (*row, *_LEFT_OUT)}
    return row | {"error": run.summary.error}


def swept_value(run: Run, key: str) -> str:
    """Without the quotes that Hydra needed."""
    value = run.config.get(key.lstrip("+"))
    typed = run.swept.get(key, "" if value is None else str(value))
    return value if isinstance(value, str) else typed.removeprefix("'").removesuffix("'")


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    if not isinstance(value, str) or not value.lstrip().startswith(("=", "+", "-", "@")):
        return value
    try:
        return value if np.isfinite(float(value)) else f"'{value}"
    except ValueError:
        return f"'{value}"


def as_text(board: Leaderboard) -> str:
    table = [["", "trial", *board.keys, "accuracy (95% interval)", "margin", "status"]]
    for standing in board.standings:
        run, scores = standing.run, ["", ""]
        if standing.accuracy is not None:
            scores = [
                "{:.1%} ({:.1%} to {:.1%})".format(*standing.accuracy),
                f"{standing.margin:.3f}",
            ]
        status = (
            run.status + ", chosen fell" * standing.chosen_fell + ", looping" * standing.looping
        )
        values = [swept_value(run, key) for key in board.keys]
        table.append([str(standing.rank or "-"), run.name, *values, *scores, status])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([*lines, "", *board.notes])
