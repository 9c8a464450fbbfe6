"""Direct preference optimisation (Rafailov et al., 2023)."""

import jax

from orpo_exp.batch import Array, Metrics, Scores, Totals
from orpo_exp.losses._shares import gains, pair_mean, reward_metrics

NEEDS_PAIRS = True
NEEDS_REFERENCE = True


def loss(scores: Scores, totals: Totals, *, beta: "float | Array") -> Metrics:
    chosen, rejected = beta * gains(scores).T
    value = pair_mean(-jax.nn.log_sigmoid(chosen - rejected), scores, totals)
    return {"loss": value, **reward_metrics(chosen, rejected, scores, totals, beta)}
