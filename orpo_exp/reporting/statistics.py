"""Intervals and tests on held-out pairs, all at the 95% level."""

import math
from typing import Any, NamedTuple

import numpy as np

LEVEL = 0.05


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def share(hits: np.ndarray) -> Estimate:
    """Wilson's interval, which holds for few pairs and near 0 or 1."""
    interval = _stats().binomtest(int(hits.sum()), len(hits)).proportion_ci(1 - LEVEL, "wilson")
    return Estimate(float(hits.mean()), *map(float, interval))


def mean(values: np.ndarray) -> Estimate:
    """Student's interval."""
    value = float(values.mean())
    if len(values) < 2:
        return Estimate(value, -math.inf, math.inf)
    error = values.std(ddof=1) / math.sqrt(len(values))
    low, high = _stats().t.interval(1 - LEVEL, len(values) - 1)
    return Estimate(value, float(value + low * error), float(value + high * error))


def differ(hits: np.ndarray, others: np.ndarray) -> bool:
    """McNemar's exact test: only the pairs that one gets right and the other wrong can tell."""
    wins, telling = int((hits & ~others).sum()), int((hits != others).sum())
    return telling > 0 and bool(_stats().binomtest(wins, telling).pvalue < LEVEL)


def _stats() -> Any:
    from scipy import stats  # It takes a second, which a refused command shouldn't wait for.

    return stats


def margins(logps: np.ndarray) -> np.ndarray:
    """[pairs, 2] to [pairs], the log odds of the chosen answer over the rejected one."""
    odds = logps - np.log(-np.expm1(np.minimum(logps, -1e-7)))
    return odds[:, 0] - odds[:, 1]
