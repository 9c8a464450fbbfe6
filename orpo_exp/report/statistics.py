"""Intervals and tests on held-out pairs, all at the 95% level."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

LEVEL = 0.05


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def share(hits: np.ndarray) -> Estimate:
    """Wilson's interval, which holds for few pairs and near 0 or 1."""
    count, value, z = len(hits), float(hits.mean()), float(special.ndtri(1 - LEVEL / 2))
    centre = value + z**2 / (2 * count)
    spread = z * math.sqrt(value * (1 - value) / count + z**2 / (4 * count**2))
    low, high = ((centre + sign * spread) / (1 + z**2 / count) for sign in (-1, 1))
    return Estimate(value, max(0.0, min(low, value)), min(1.0, max(high, value)))


def mean(values: np.ndarray) -> Estimate:
    """Student's interval."""
    count, value, spread = len(values), float(values.mean()), math.inf
    if count > 1:
        spread = special.stdtrit(count - 1, 1 - LEVEL / 2) * values.std(ddof=1) / math.sqrt(count)
    return Estimate(value, value - spread, value + spread)


def differ(hits: np.ndarray, others: np.ndarray) -> bool:
    """McNemar's exact test: only the pairs that one gets right and the other wrong can tell."""
    wins, losses = int((hits & ~others).sum()), int((others & ~hits).sum())
    return wins + losses > 0 and 2 * special.bdtr(min(wins, losses), wins + losses, 0.5) < LEVEL


def margins(logps: np.ndarray) -> np.ndarray:
    """[pairs, 2] to [pairs], the log odds of the chosen answer over the rejected one."""
    odds = logps - np.log(-np.expm1(np.minimum(logps, -1e-7)))
    return odds[:, 0] - odds[:, 1]
