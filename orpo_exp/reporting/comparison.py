"""Two models' answers to the same prompts: the figures, and their report."""

from functools import partial
from typing import Any

import numpy as np

from orpo_exp.console import say, warn
from orpo_exp.reporting import statistics
from orpo_exp.reporting.findings import Finding, of_answers
from orpo_exp.reporting.page import fill
from orpo_exp.reporting.tables import write_rows
from orpo_exp.reporting.write import REPORT_FILE
from orpo_exp.storage.paths import write_text
from orpo_exp.storage.run_folder import RunFolder

Figures = dict[str, Any]
_SHOWN = 500  # The page stays quick, and the files have them all.
_RATES = [
    f"{rate}{end}"
    for rate in ("win_rate", "length_controlled_win_rate")
    for end in ("", "_low", "_high")
]


def win_rates(lines: list[dict[str, Any]], length_gaps: list[int]) -> Figures:
    """Of the prompts that the model was not trained on, or of all where there are none such.

    Each rate is None unless most of those prompts got a verdict that holds in both orders.
    """
    is_seen = np.array([line["seen"] for line in lines])
    counted = np.flatnonzero(is_seen if is_seen.all() else ~is_seen)
    judged = [at for at in counted if lines[at]["outcome"] is not None]
    outcomes = np.array([lines[at]["outcome"] for at in judged])
    contradicted = sum(lines[at]["contradicted"] for at in judged)
    found: Figures = {
        "prompts": len(lines),
        "seen_prompts": int(is_seen.sum()),
        "unjudged": len(counted) - len(judged),
        "contradicted": contradicted,
        "wins": int((outcomes == 1).sum()),
        "ties": int((outcomes == 0.5).sum()) - contradicted,
        "losses": int((outcomes == 0).sum()),
    }
    if seen := [x["outcome"] for x in lines if x["seen"] and x["outcome"] is not None]:
        found["seen_win_rate"] = float(np.mean(seen))
    if 2 * (len(judged) - contradicted) < len(counted):
        return found | dict.fromkeys(_RATES)
    controlled = statistics.length_controlled(outcomes, np.array(length_gaps)[judged])
    return found | dict(zip(_RATES, (*statistics.win_rate(outcomes), *controlled), strict=True))


def verdict(figures: Figures) -> str:
    if figures["win_rate"] is None:
        if figures.get("contradicted"):
            return (
                "There is no win rate: the judge's verdict changed with the answers' order on "
                f"{figures['contradicted']:,} prompts, and so contradicted itself. Use another."
            )
        if figures["wins"] + figures["ties"] + figures["losses"]:
            return "There is no win rate, because most prompts got no verdict."
        return "No judge gave a verdict, so there is no win rate."
    rate, low, high, controlled = (figures[name] for name in _RATES[:4])
    interval = [figures[name] for name in _RATES[4:] if name in figures]
    rates = f"{rate:.1%} ({low:.1%} to {high:.1%}), and {controlled:.1%} at equal length"
    if interval:
        rates += " ({:.1%} to {:.1%})".format(*interval)
    if figures.get("seen_prompts") == figures["prompts"]:
        return (
            "There is no verdict, because the model was trained on every prompt. "
            f"On those it wins {rates}."
        )
    word = "within chance of"
    if figures["win_rate_low"] > 0.5 or figures["win_rate_high"] < 0.5:
        word = "better than" if figures["win_rate"] > 0.5 else "worse than"
    return f"The model is {word} its baseline: it wins {rates}."


def remarks(figures: Figures) -> list[str]:
    """On the prompts that are counted apart."""
    found, seen = [], figures.get("seen_prompts") or 0
    if 0 < seen < figures["prompts"]:
        own = (
            f" (it wins {figures['seen_win_rate']:.1%} of them)"
            if "seen_win_rate" in figures
            else ""
        )
        found.append(f"{seen:,} prompts that the model was trained on are left out{own}.")
    if figures["unjudged"]:
        found.append(f"{figures['unjudged']:,} prompts got no readable verdict, and are left out.")
    if figures.get("contradicted") and figures["win_rate"] is not None:
        found.append(
            f"On {figures['contradicted']:,} prompts the verdict changed with the answers' order. "
            "Each counts as half a win."
        )
    return found


def print_comparison(figures: Figures, has_judge: bool) -> None:
    say(f"\n{verdict(figures)}")
    for remark in remarks(figures) if has_judge else ():
        say(remark)
    for side, title in (("answers", "model"), ("baseline_answers", "baseline")):
        say(f"  {title:<9} {describe_answers(figures[side])}")
    for title, text in _findings(figures):
        warn(f"{title.lower()}. {text}")


def _findings(figures: Figures) -> list[Finding]:
    rates = {name: figures[name] for name in _RATES if figures.get(name) is not None}
    return list(of_answers(figures["baseline_answers"], figures["answers"] | rates))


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


def write_comparison(folder: RunFolder, lines: list[dict[str, Any]]) -> None:
    """The folder's summary must have the figures."""
    folder.write_lines("comparison.jsonl", lines)
    folder.write("comparison.csv", partial(write_rows, lines))
    write_comparison_report(folder, lines)


def write_comparison_report(folder: RunFolder, lines: list[dict[str, Any]]) -> None:
    figures, rounds = folder.summary.as_dict(), folder.summary.rounds
    start = folder.summary.model.path
    page = fill(
        "comparison.html",
        title=folder.path.name,
        verdict=verdict(figures),
        remarks=remarks(figures),
        figures=figures,
        findings=_findings(figures),
        lines=lines[:_SHOWN],
        rounds=rounds,
        model=f"Round {len(rounds)}" if rounds else start,
        baseline=start if rounds else figures["baseline"]["path"],
        judge=figures.get("judge_name"),
        has_verdicts=any(line["outcome"] is not None for line in lines),
    )
    folder.write(REPORT_FILE, partial(write_text, text=page))
    say(f"\nReport: {folder.path / REPORT_FILE}")
