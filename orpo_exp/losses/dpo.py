"""Direct preference optimisation (Rafailov et al., 2023)."""

import jax

from orpo_exp.losses._shares import gains
from orpo_exp.types import Array, Scores, Totals

NEEDS_REFERENCE = True


def loss(scores: Scores, totals: Totals, *, beta: "float | Array") -> jax.Array:
    chosen, rejected = beta * gains(scores).T
    return -jax.nn.log_sigmoid(chosen - rejected)
