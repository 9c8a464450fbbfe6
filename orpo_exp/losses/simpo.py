"""Simple preference optimisation (Meng, Xia and Chen, 2024), with no NLL term."""

import jax

from orpo_exp.batch import Array, Metrics, Scores, Totals
from orpo_exp.losses._shares import pair_mean, reward_metrics

NEEDS_PAIRS = True


def loss(scores: Scores, totals: Totals, *, beta: "float | Array", gamma: float = 0.5) -> Metrics:
    chosen, rejected = beta * scores.chosen_logps, beta * scores.rejected_logps
    value = pair_mean(-jax.nn.log_sigmoid(chosen - rejected - gamma), scores, totals)
    return {"loss": value, **reward_metrics(chosen, rejected, scores, totals, beta)}
