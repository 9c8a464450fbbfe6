"""The held-out metric that ranks, and the paired values by which two models' are compared."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from orpo_exp.reporting import statistics
from orpo_exp.reporting.runs import Evidence, logps, prompts_of
from orpo_exp.storage.score_lines import log_odds, weights_of

ACCURACY = "pair_accuracy"
_LOWER_IS_BETTER = ("loss", "nll", "/rejected", "/looping", "/unjudged", "kl")  # By the name's end.
_OF_PAIRS = {
    ACCURACY: lambda found: found[:, 0] > found[:, 1],
    "log_odds_chosen": log_odds,
    "logps/chosen": lambda found: found[:, 0],
    "logps/rejected": lambda found: found[:, 1],
}
_OF_ANSWERS = {
    "answers/reward": lambda line: line.get("reward"),
    "answers/stopped": lambda line: line.get("stopped"),
    "answers/looping": lambda line: line.get("looping"),
    "answers/tokens": lambda line: len(line.get("answer_ids", ())),
}


@dataclass(frozen=True)
class Metric:
    typed: str = ACCURACY  # A leading minus makes the lowest win, and a plus the highest.

    @property
    def name(self) -> str:
        return self.typed.lstrip("+-")

    @property
    def title(self) -> str:
        return "accuracy" if self.name == ACCURACY else self.name

    @property
    def sign(self) -> int:
        if self.typed != self.name:
            return -1 if self.typed.startswith("-") else 1
        return -1 if self.name.endswith(_LOWER_IS_BETTER) else 1

    @property
    def is_of_pairs(self) -> bool:
        return self.name in _OF_PAIRS

    @property
    def tested(self) -> "Metric":
        """What a paired test uses. Some metrics have no value for each pair or answer."""
        return self if self.is_of_pairs or self.name in _OF_ANSWERS else Metric()

    def merit(self, metrics: dict[str, Any]) -> tuple[float, float] | None:
        """Higher is better. The margin breaks ties."""
        value = metrics.get(self.name)
        if not isinstance(value, int | float) or not math.isfinite(value):
            return None
        return self.sign * value, metrics.get("log_odds_chosen") or 0.0

    def values(self, evidence: Evidence) -> dict[Any, float]:
        """By pair, or by the prompt that was answered."""
        if self.is_of_pairs:
            found = _OF_PAIRS[self.name](logps(evidence.pairs)).astype(float)
            return dict(zip(evidence.pairs, found.tolist(), strict=True))
        of_line = _OF_ANSWERS[self.name]
        by_prompt = {(x.get("row"), x["prompt"]): of_line(x) for x in evidence.answers}
        return {key: float(value) for key, value in by_prompt.items() if value is not None}

    def gains(self, before: Evidence, after: Evidence) -> np.ndarray:
        """[the prompts that both have], positive where `after` is better."""
        old, new = self.tested.values(before), self.tested.values(after)
        keys = [key for key in new if key in old]
        gains = self.tested.sign * np.array([new[key] - old[key] for key in keys])
        if not (self.tested.is_of_pairs and keys):
            return gains
        weights = np.array(weights_of(after.pairs[key] for key in keys))
        return statistics.by_prompt(gains * weights / weights.mean(), prompts_of(after.pairs, keys))

    @property
    def unit(self) -> str:
        return "pairs" if self.tested.is_of_pairs else "prompts"

    def show(self, value: float | None) -> str:
        is_share = "accurac" in self.name or self.name in ("answers/stopped", "answers/looping")
        return "" if value is None else f"{value:.1%}" if is_share else f"{value:.3f}"
