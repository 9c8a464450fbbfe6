"""Two models' answers to the same prompts: the figures, and their report."""

from functools import partial
from typing import Any

import numpy as np

from orpo_exp.console import say, warn
from orpo_exp.reporting import statistics
from orpo_exp.reporting.findings import of_answers
from orpo_exp.reporting.tables import write_rows
from orpo_exp.reporting.write import REPORT_FILE
from orpo_exp.storage.paths import write_text
from orpo_exp.storage.run_folder import RunFolder

Figures = dict[str, Any]
_SHOWN = 500  # The page stays quick, and the files have them all.
_RATES = ("win_rate", "win_rate_low", "win_rate_high", "length_controlled_win_rate")


def win_rates(lines: list[dict[str, Any]]) -> Figures:
    """Of the lines that have a verdict. With none, each rate is None."""
    judged = [line for line in lines if line["outcome"] is not None]
    outcomes = np.array([line["outcome"] for line in judged])
    found: Figures = {"prompts": len(lines), "unjudged": len(lines) - len(judged)}
    found |= {k: int((outcomes == x).sum()) for k, x in (("wins", 1), ("ties", 0.5), ("losses", 0))}
    if not judged:
        return found | dict.fromkeys(_RATES)
    gaps = np.array([len(line["answer"]) - len(line["baseline"]) for line in judged])
    rates = (*statistics.win_rate(outcomes), statistics.length_controlled(outcomes, gaps))
    return found | dict(zip(_RATES, rates, strict=True))


def verdict(figures: Figures) -> str:
    if figures["win_rate"] is None:
        return "No judge gave a verdict, so there is no win rate."
    rate, low, high, controlled = (figures[name] for name in _RATES)
    word = "better than" if low > 0.5 else "worse than" if high < 0.5 else "within chance of"
    return (
        f"The model is {word} its baseline: it wins {rate:.1%} ({low:.1%} to {high:.1%}), "
        f"and {controlled:.1%} at equal length."
    )


def print_comparison(figures: Figures, has_judge: bool) -> None:
    say(f"\n{verdict(figures)}")
    if has_judge and figures["unjudged"]:
        warn(f"{figures['unjudged']:,} prompts got no readable verdict, and are left out.")
    for side, title in (("answers", "model"), ("baseline_answers", "baseline")):
        say(f"  {title:<9} {describe_answers(figures[side])}")
    for title, text in of_answers(figures["baseline_answers"], figures["answers"]):
        warn(f"{title.lower()}. {text}")


def describe_answers(metrics: Figures) -> str:
    shapes = {
        "answers/tokens": "{:.1f} tokens on average",
        "answers/stopped": "{:.0%} stop",
        "answers/looping": "{:.0%} loop",
        "answers/reward": "reward {:.3f}",
        "retain_nll": "retain_nll {:.3f}",
    }
    return ", ".join(
        shape.format(metrics[name]) for name, shape in shapes.items() if name in metrics
    )


def write_comparison(
    folder: RunFolder, lines: list[dict[str, Any]], figures: Figures, about: dict[str, Any]
) -> None:
    """`about` has the names of the `model`, the `baseline` and the `judge`, and any `rounds`."""
    from orpo_exp.reporting.page import fill  # Matplotlib is slow to import.

    folder.write_lines("comparison.jsonl", lines)
    folder.write("comparison.csv", partial(write_rows, lines))
    page = fill(
        "comparison.html",
        title=folder.path.name,
        verdict=verdict(figures),
        figures=figures,
        findings=list(of_answers(figures["baseline_answers"], figures["answers"])),
        lines=lines[:_SHOWN],
        **about,
    )
    folder.write(REPORT_FILE, partial(write_text, text=page))
    say(f"\nReport: {folder.path / REPORT_FILE}")
