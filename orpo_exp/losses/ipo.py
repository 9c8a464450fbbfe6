"""Identity preference optimisation (Azar et al., 2023), on means over tokens, as in TRL."""

import jax.numpy as jnp

from orpo_exp.batch import Array, Metrics, Scores, Totals
from orpo_exp.losses._shares import gains, pair_mean, reward_metrics

NEEDS_PAIRS = True
NEEDS_REFERENCE = True
NEEDS_POSITIVE_BETA = True


def loss(scores: Scores, totals: Totals, *, beta: "float | Array") -> Metrics:
    chosen, rejected = (gains(scores) / jnp.maximum(scores.lengths, 1)).T
    value = pair_mean(jnp.square(chosen - rejected - 0.5 / beta), scores, totals)
    chosen, rejected = beta * gains(scores).T
    return {"loss": value, **reward_metrics(chosen, rejected, scores, totals, beta)}
