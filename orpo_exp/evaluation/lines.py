"""The lines of a scores file, and the figures that mean the same under every loss."""

from typing import Any

import numpy as np

from orpo_exp.storage.score_lines import Line, as_pairs, log_odds, weights_of
from orpo_exp.training.packed.score import Scored
from orpo_exp.trees.example import REFERENCE, Example

_SIDES = ("chosen", "rejected")


def score_lines(
    example: Example, scored: Scored, origin: Line, prompt_hash: int, cells: dict[str, Any]
) -> list[Line]:
    """One for each pair, or one for a lone answer. `cells` are its row's other columns."""
    sums, lengths = scored.sums, [len(answer.ids) for answer in example.answers]
    pairs: list[tuple[int | None, int | None]] = [*example.pairs]
    pairs = pairs or [(0, None) if example.is_good else (None, 0)]
    means = np.divide(sums, lengths).tolist()
    if scored.are_rewards:  # The log-probability of being good, whose log odds are the reward.
        means = (-np.logaddexp(0, np.negative(sums))).tolist()
    lines = []
    for number, pair in enumerate(pairs):
        line = origin | {"prompt_id": f"{prompt_hash:016x}"}
        if len(example.answers) > 2:
            line["pair"] = number
        if example.weight != 1:
            line["row_weight"] = example.weight
        for side, at in zip(_SIDES, pair, strict=True):
            line[f"logps/{side}"] = None if at is None else means[at]
            if scored.are_rewards:
                line[f"rewards/{side}"] = None if at is None else sums[at]
        for side, at in zip(_SIDES, pair, strict=True):
            line[f"tokens/{side}"] = 0 if at is None else lengths[at]
        if (reference := example.answer_columns.get(REFERENCE)) is not None:
            chosen, rejected = (
                0.0 if at is None else sums[at] - float(reference[at].sum(dtype=np.float64))
                for at in pair
            )
            line["implicit_margin"] = chosen - rejected
        lines.append(line | cells)
    return lines


def pair_figures(lines: list[Line], with_lone_answers: bool = False) -> dict[str, float]:
    """`with_lone_answers` takes each side's mean over all its answers, in a pair or not."""
    found = {}
    pairs = as_pairs(lines)
    for name in (f"logps/{side}" for side in _SIDES):
        if own := [x for x in (lines if with_lone_answers else pairs) if x[name] is not None]:
            found[name] = np.average([line[name] for line in own], weights=weights_of(own))
    if pairs:
        logps = np.array([[line[f"logps/{side}"] for side in _SIDES] for line in pairs])
        found["pair_accuracy"] = np.average(logps[:, 0] > logps[:, 1], weights=weights_of(pairs))
        found["log_odds_chosen"] = np.average(log_odds(logps), weights=weights_of(pairs))
    return {name: float(value) for name, value in found.items()}
