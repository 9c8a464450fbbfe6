"""Simple preference optimisation (Meng, Xia and Chen, 2024), with no NLL term."""

import jax

from orpo_exp.types import Array, Scores, Totals


def loss(
    scores: Scores, totals: Totals, *, beta: "float | Array", gamma: float | None = None
) -> jax.Array:
    margin = beta / 2 if gamma is None else gamma
    chosen, rejected = beta * scores.chosen_logps, beta * scores.rejected_logps
    return -jax.nn.log_sigmoid(chosen - rejected - margin)
