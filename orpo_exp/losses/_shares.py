"""The pieces that losses have in common."""

import jax
import jax.numpy as jnp

from orpo_exp.batch import Array, Metrics, Scores, Totals

_HIGHEST_LOGP = -1e-7  # At 0 the odds are infinite.


def pair_mean(values: Array, scores: Scores, totals: Totals) -> jax.Array:
    """The share of a mean over the step's pairs. Filler adds exactly zero."""
    return jnp.where(scores.is_pair, values, 0).sum() / totals.pairs


def log_odds(chosen_logps: Array, rejected_logps: Array) -> jax.Array:
    """[pairs]: the log of the chosen answer's odds over the rejected one's."""

    def logit(logps: Array) -> jax.Array:
        logps = jnp.asarray(logps, jnp.float32)
        return logps - jnp.log(-jnp.expm1(jnp.minimum(logps, _HIGHEST_LOGP)))

    return logit(chosen_logps) - logit(rejected_logps)


def chosen_metrics(scores: Scores, totals: Totals) -> Metrics:
    return {
        "nll_loss": jnp.divide(scores.nll_sum, totals.nll_tokens),
        "chosen_accuracy": jnp.divide(scores.correct, totals.chosen_tokens),
        "logps/chosen": pair_mean(scores.chosen_logps, scores, totals),
    }


def pair_metrics(scores: Scores, totals: Totals) -> Metrics:
    """The figures that mean the same under every loss."""
    chosen, rejected = scores.chosen_logps, scores.rejected_logps
    return {
        "pair_accuracy": pair_mean(chosen > rejected, scores, totals),
        "logps/chosen": pair_mean(chosen, scores, totals),
        "logps/rejected": pair_mean(rejected, scores, totals),
        "log_odds_chosen": pair_mean(log_odds(chosen, rejected), scores, totals),
    }
