"""Two models' answers to the same prompts: the win rates, and what they say."""

from typing import Any

import numpy as np

from orpo_exp.reporting import statistics

Figures = dict[str, Any]
RATES = [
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
    found["wins_over_empty"] = sum(
        lines[at]["outcome"] == 1 and lines[at].get("baseline_empty", False) for at in judged
    )
    if seen := [x["outcome"] for x in lines if x["seen"] and x["outcome"] is not None]:
        found["seen_win_rate"] = float(np.mean(seen))
    if 2 * (len(judged) - contradicted) < len(counted):
        return found | dict.fromkeys(RATES)
    controlled = statistics.length_controlled(outcomes, np.array(length_gaps)[judged])
    return found | dict(zip(RATES, (*statistics.win_rate(outcomes), *controlled), strict=True))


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
    rate, low, high, controlled = (figures[name] for name in RATES[:4])
    interval = [figures[name] for name in RATES[4:] if name in figures]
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
    if count := figures.get("wins_over_empty"):
        found.append(f"{count:,} of its {figures['wins']:,} wins were against an empty answer.")
    if figures["unjudged"]:
        found.append(f"{figures['unjudged']:,} prompts got no readable verdict, and are left out.")
    if figures.get("contradicted") and figures["win_rate"] is not None:
        found.append(
            f"On {figures['contradicted']:,} prompts the verdict changed with the answers' order. "
            "Each counts as half a win."
        )
    return found
