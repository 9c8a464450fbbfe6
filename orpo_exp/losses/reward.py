"""A reward model's loss: the Bradley-Terry model of a preference."""

import jax.numpy as jnp

from orpo_exp.losses._terms import Number, sigmoid_loss
from orpo_exp.types import Metrics, Scores, Totals

TRAINS_SCORE_HEAD = True  # So `scores.logps` holds each answer's reward.
TAKES_MARGIN = True
DECODER_ONLY = True


def loss(
    scores: Scores,
    totals: Totals,
    *,
    beta: Number,
    label_smoothing: Number = 0.0,
    center_weight: Number = 0.0,
) -> Metrics:
    chosen, rejected = jnp.asarray(scores.logps).T
    losses = sigmoid_loss(beta * (chosen - rejected) - scores.margin, label_smoothing)
    return {
        "loss": losses + center_weight * jnp.square(chosen + rejected),
        "pair_accuracy": chosen > rejected,
        "rewards/accuracies": chosen > rejected,
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
    }
