"""Intervals and tests on held-out pairs, all at the 95% level."""

import math
from typing import Any, NamedTuple

import numpy as np

LEVEL = 0.05
_PRIOR = np.array([0.1, 1e-9])  # Precisions, of the model's term and of length's.


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def share(hits: np.ndarray) -> Estimate:
    """Wilson's interval, which holds for few pairs and near 0 or 1."""
    interval = _stats().binomtest(int(hits.sum()), len(hits)).proportion_ci(1 - LEVEL, "wilson")
    return Estimate(float(hits.mean()), *map(float, interval))


def win_rate(outcomes: np.ndarray) -> Estimate:
    """Wilson's interval, with a tie as half a win. Ties make it wider than it need be."""
    rate, spread = float(outcomes.mean()), _stats().norm.ppf(1 - LEVEL / 2) ** 2 / len(outcomes)
    centre, half = rate + spread / 2, math.sqrt(spread * (rate * (1 - rate) + spread / 4))
    return Estimate(
        rate, *(float(np.clip((centre + x) / (1 + spread), 0, 1)) for x in (-half, half))
    )


def length_controlled(outcomes: np.ndarray, gaps: np.ndarray) -> float:
    """The win rate that a logistic fit gives for answers of equal length (arXiv 2404.04475).

    `gaps` are the differences in length. The paper's term for a prompt's difficulty needs many
    models, and is left out. A weak prior on the model's own term lets length take all the credit
    where it alone explains the outcomes.
    """
    from scipy import optimize, special

    terms = np.stack([np.ones(len(gaps)), np.tanh(gaps / (gaps.std() or 1))], axis=1)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, pull = terms @ weights, _PRIOR * weights
        value = (np.logaddexp(0, logits) - outcomes * logits).sum() + pull @ weights / 2
        return value, terms.T @ (special.expit(logits) - outcomes) + pull

    return float(special.expit(optimize.minimize(loss, np.zeros(2), jac=True).x[0]))


def mean(values: np.ndarray) -> Estimate:
    """Student's interval."""
    value = float(values.mean())
    if len(values) < 2:
        return Estimate(value, -math.inf, math.inf)
    error = values.std(ddof=1) / math.sqrt(len(values))
    low, high = _stats().t.interval(1 - LEVEL, len(values) - 1)
    return Estimate(value, float(value + low * error), float(value + high * error))


def chance_of_gain(gains: np.ndarray) -> float:
    """The one-sided p-value of paired differences, by Student's test.

    Where all changes have one size, as with hits and misses, only their signs can tell. That is
    McNemar's exact test.
    """
    changed = gains[gains != 0]
    if not len(changed):
        return 1.0
    if np.allclose(np.abs(changed), abs(changed[0]), rtol=1e-6, atol=0):
        wins = int((changed > 0).sum())
        return float(_stats().binomtest(wins, len(changed), alternative="greater").pvalue)
    return float(_stats().ttest_1samp(gains, 0, alternative="greater").pvalue)


def is_gain(gains: np.ndarray, tries: int = 1) -> bool:
    """At the two-sided level, shared between `tries` that could each have been the lucky one."""
    return chance_of_gain(gains) < LEVEL / 2 / tries


def differ(values: np.ndarray, others: np.ndarray) -> bool:
    gains = values.astype(float) - others
    return is_gain(gains) or is_gain(-gains)


def _stats() -> Any:
    from scipy import stats  # It takes a second, which a refused command shouldn't wait for.

    return stats


def margins(logps: np.ndarray) -> np.ndarray:
    """[pairs, 2] to [pairs], the log odds of the chosen answer over the rejected one."""
    odds = logps - np.log(-np.expm1(np.minimum(logps, -1e-7)))
    return odds[:, 0] - odds[:, 1]
