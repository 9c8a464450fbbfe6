"""Odds ratio preference optimisation (Hong, Lee and Thorne, 2024)."""

import jax
import jax.numpy as jnp

from orpo_exp.losses._shares import log_odds, pair_mean, reward_metrics
from orpo_exp.types import Array, Metrics, Scores, Totals


def odds_ratio_loss(
    beta: "float | Array", policy_chosen_logps: Array, policy_rejected_logps: Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]:
    """From each answer's mean log-probability, [pairs], to

    (beta * log sigmoid(log odds) for each pair, chosen rewards, rejected rewards,
    mean log sigmoid(log odds), mean log odds). Rewards carry no gradient.
    """
    chosen = jnp.asarray(policy_chosen_logps, jnp.float32)
    rejected = jnp.asarray(policy_rejected_logps, jnp.float32)
    odds = log_odds(chosen, rejected)
    ratio = jax.nn.log_sigmoid(odds)
    chosen_rewards, rejected_rewards = jax.lax.stop_gradient((chosen * beta, rejected * beta))
    return ratio * beta, chosen_rewards, rejected_rewards, ratio.mean(), odds.mean()


def loss(scores: Scores, totals: Totals, *, beta: "float | Array") -> Metrics:
    # With beta = 1 the terms are unscaled, so they can be logged whatever beta is, 0 included.
    ratio, chosen, rejected, _, _ = odds_ratio_loss(1.0, scores.chosen_logps, scores.rejected_logps)
    metrics = reward_metrics(beta * chosen, beta * rejected, scores, totals, beta)
    metrics["log_odds_ratio"] = pair_mean(ratio, scores, totals)
    return {"loss": metrics["nll_loss"] - beta * metrics["log_odds_ratio"], **metrics}
