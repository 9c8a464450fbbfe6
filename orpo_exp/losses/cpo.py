"""Contrastive preference optimisation (Xu et al., 2024): DPO with no reference, plus the NLL."""

import jax

from orpo_exp.losses._shares import pair_mean, reward_metrics, summed_logps
from orpo_exp.types import Array, Metrics, Scores, Totals


def loss(scores: Scores, totals: Totals, *, beta: "float | Array") -> Metrics:
    chosen, rejected = beta * summed_logps(scores).T
    metrics = reward_metrics(chosen, rejected, scores, totals, beta)
    preference = pair_mean(-jax.nn.log_sigmoid(chosen - rejected), scores, totals)
    return {"loss": preference + metrics["nll_loss"], **metrics}
