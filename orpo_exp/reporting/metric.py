"""The held-out metric that ranks, and the paired values by which two models' are compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orpo_exp.reporting import statistics
from orpo_exp.reporting.runs import GAIN, Evidence, logps, prompts_of
from orpo_exp.reporting.seeds import SeedSpread, chance_of_lead
from orpo_exp.storage.score_lines import log_odds, weights_of

ACCURACY, REWARD = "pair_accuracy", "answers/reward"
BY_GAIN = "gain_accuracy"  # The share of pairs whose chosen answer gained more over the start.
_LOWER_IS_BETTER = ("loss", "nll", "/rejected", "/looping", "/unjudged", "kl", "perplexity")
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
        return {ACCURACY: "accuracy", REWARD: "reward"}.get(self.name, self.name)

    @property
    def sign(self) -> int:
        if self.typed != self.name:
            return -1 if self.typed.startswith("-") else 1
        return -1 if self.name.endswith(_LOWER_IS_BETTER) else 1

    @property
    def is_of_pairs(self) -> bool:
        return self.name in _OF_PAIRS or self.name == BY_GAIN

    @property
    def tested(self) -> "Metric":
        """What a paired test uses. Some metrics have no value for each pair or answer."""
        if self.is_of_pairs or self.name in _OF_ANSWERS or self.name.startswith("tasks/"):
            return self
        return Metric(REWARD if "win_rate" in self.name else ACCURACY)

    def merit(self, metrics: dict[str, Any]) -> tuple[float, float] | None:
        """Higher is better. The margin breaks ties."""
        value = metrics.get(self.name)
        if not isinstance(value, int | float) or not math.isfinite(value):
            return None
        return self.sign * value, metrics.get("log_odds_chosen") or 0.0

    def values(self, evidence: Evidence) -> dict[Any, float]:
        """By pair, by the prompt that was answered, or by a task's document."""
        if self.name == BY_GAIN:
            return {key: float(x[GAIN] > 0) for key, x in evidence.pairs.items() if GAIN in x}
        if self.is_of_pairs:
            found = _OF_PAIRS[self.name](logps(evidence.pairs)).astype(float)
            return dict(zip(evidence.pairs, found.tolist(), strict=True))
        if self.name not in _OF_ANSWERS:
            return dict(enumerate(evidence.tasks.get(self.name, {}).get("values", ())))
        of_line = _OF_ANSWERS[self.name]
        by_prompt = {(x.get("row"), x["prompt"]): of_line(x) for x in evidence.answers}
        return {key: float(value) for key, value in by_prompt.items() if value is not None}

    def by_prompt(self, evidences: Sequence[Evidence]) -> tuple[np.ndarray, np.ndarray]:
        """On the prompts that all have: each one's weighted sum over its pairs, [evidences,
        prompts], and the sums of those weights, [prompts]."""
        each = [self.tested.values(evidence) for evidence in evidences]
        keys = [key for key in each[-1] if all(key in other for other in each)]
        values = np.array([[own[key] for key in keys] for own in each])
        if not (self.tested.is_of_pairs and keys):
            return values, np.ones(len(keys))
        pairs = evidences[-1].pairs
        weights, prompts = np.array(weights_of(pairs[key] for key in keys)), prompts_of(pairs, keys)
        weights /= weights.mean()
        *sums, sizes = (statistics.by_prompt(row * weights, prompts) for row in (*values, 1))
        return np.array(sums), sizes

    def gains(self, before: Evidence, after: Evidence) -> np.ndarray:
        """[the prompts that both have], positive where `after` is better."""
        (old, new), _ = self.by_prompt([before, after])
        return self.tested.sign * (new - old)

    def chance_of_lead(
        self,
        ahead: Sequence[Evidence],
        behind: Sequence[Evidence],
        pooled: SeedSpread | None = None,
    ) -> float | None:
        """Of two settings, by their seeds. None where they have no paired values."""
        values = self.tested.sign * self.by_prompt([*ahead, *behind])[0]
        if not values.size:
            return None
        return chance_of_lead(values[: len(ahead)], values[len(ahead) :], pooled)

    @property
    def is_share(self) -> bool:
        shares = ("answers/stopped", "answers/looping", "win_rate")
        return "accurac" in self.name or self.name in shares

    @property
    def unit(self) -> str:
        return "pairs" if self.tested.is_of_pairs else "prompts"

    def show(self, value: float | None) -> str:
        return "" if value is None else f"{value:.1%}" if self.is_share else f"{value:.3f}"


def metric_named(typed: str | None) -> Metric | None:
    return Metric(typed) if typed else None
