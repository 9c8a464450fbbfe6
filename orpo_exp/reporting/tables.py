"""The leaderboard as CSV files, and as text for a terminal."""

import csv
from pathlib import Path
from typing import Any

import numpy as np

from orpo_exp.reporting.metric import ACCURACY
from orpo_exp.reporting.ranking import SCORED, Figures, Leaderboard, Standing
from orpo_exp.reporting.runs import Run
from orpo_exp.storage.paths import replacing

_LEFT_OUT = ("step", "split", "rung", "seconds", "pairs_per_second")


def trial_rows(board: Leaderboard) -> list[dict[str, Any]]:
    return [as_row(s, _swept(s.run, board.keys)) for s in board.standings]


def setting_rows(board: Leaderboard) -> list[dict[str, Any]]:
    rows = []
    for place, setting in enumerate(board.settings, 1):
        best = setting.standings[0]
        row: dict[str, Any] = {"rank": place if best.rank else None, "status": str(setting.status)}
        row |= _swept(best.run, board.setting_keys)
        row |= {"seeds": len(setting.values), "mean": setting.mean, "sd": setting.sd}
        row["seeds_beating_start"] = sum(bool(s.beats_start) for s in setting.standings)
        rows.append(row | {"trials": " ".join(s.run.name for s in setting.standings)})
    return rows


def _swept(run: Run, keys: list[str]) -> dict[str, str]:
    return {key.lstrip("+"): swept_value(run, key) for key in keys}


def as_row(standing: Standing, swept: dict[str, Any]) -> dict[str, Any]:
    run, accuracy = standing.run, standing.figures.accuracy or (None, None, None)
    row: dict[str, Any] = {"trial": run.name, "status": str(run.status)}
    row |= swept | {"rank": standing.rank}
    row |= zip(("pair_accuracy", "pair_accuracy_low", "pair_accuracy_high"), accuracy, strict=True)
    row |= {"log_odds_chosen": standing.figures.margin, "tied_with_best": standing.tied_with_best}
    row |= {"chosen_fell": standing.chosen_fell, "looping": standing.looping}
    row |= {"steps": run.steps, "beats_start": standing.beats_start}
    metrics = run.held_out if run.status in SCORED else {}
    row |= {name: n for name, n in metrics.items() if name not in (*row, *_LEFT_OUT)}
    return row | {"error": run.summary.error}


def write_rows(rows: list[dict[str, Any]], file: Path) -> None:
    with replacing(file) as stream:
        writer = csv.DictWriter(stream, list({key: None for row in rows for key in row}))
        writer.writeheader()
        writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)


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
    metric = board.metric
    other = [metric.name] * (metric.name != ACCURACY)

    def cells(figures: Figures) -> list[str]:
        found = [metric.show(figures.value)] * len(other)
        if figures.accuracy is None:
            return [*found, "", ""]
        accuracy = "{:.1%} ({:.1%} to {:.1%})".format(*figures.accuracy)
        return [*found, accuracy, f"{figures.margin:.3f}"]

    heads = ["accuracy (95% interval)", "margin", "steps", "status"]
    table = [["", "trial", *board.keys, *other, *heads]]
    for run, figures in board.starts:
        about = run.summary.model.path if len(board.starts) > 1 else ""
        table.append(["", "start", *[""] * len(board.keys), *cells(figures), "0", about])
    for s in board.standings:
        flags = {"beats start": s.beats_start, "chosen fell": s.chosen_fell, "looping": s.looping}
        status = ", ".join([s.run.status, *(flag for flag, is_set in flags.items() if is_set)])
        values = [*_swept(s.run, board.keys).values(), *cells(s.figures)]
        table.append([str(s.rank or "-"), s.run.name, *values, str(s.run.steps), status])
    if not board.has_seeds:
        return _aligned(table)
    settings = [["", *board.setting_keys, "seeds", f"mean {metric.title}", "sd", "status"]]
    for row in setting_rows(board):
        values = [row[key.lstrip("+")] for key in board.setting_keys]
        spread = [str(row["seeds"]), metric.show(row["mean"]), metric.show(row["sd"])]
        settings.append([str(row["rank"] or "-"), *values, *spread, row["status"]])
    return f"{_aligned(settings)}\n\n{_aligned(table)}"


def _aligned(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
