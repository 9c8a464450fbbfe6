"""Simple preference optimisation (Meng, Xia and Chen, 2024), with no NLL term."""

import jax

from orpo_exp.types import Array, Scores, Totals


def loss(scores: Scores, totals: Totals, *, beta: "float | Array", gamma: float = 0.5) -> jax.Array:
    chosen, rejected = beta * scores.chosen_logps, beta * scores.rejected_logps
    return -jax.nn.log_sigmoid(chosen - rejected - gamma)
