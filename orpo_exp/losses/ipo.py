"""Identity preference optimisation (Azar et al., 2023), on means over tokens, as in TRL."""

import jax
import jax.numpy as jnp

from orpo_exp.losses._shares import gains
from orpo_exp.types import Array, Scores, Totals

NEEDS_REFERENCE = True
NEEDS_POSITIVE_BETA = True


def loss(scores: Scores, totals: Totals, *, beta: "float | Array") -> jax.Array:
    chosen, rejected = (gains(scores) / jnp.maximum(scores.lengths, 1)).T
    return jnp.square(chosen - rejected - 0.5 / beta)
