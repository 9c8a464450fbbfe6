"""The pieces that losses have in common."""

import jax
import jax.numpy as jnp

from orpo_exp.types import Array, Metrics, Scores, Totals

_HIGHEST_LOGP = -1e-7  # At 0 the odds are infinite.
_ROUNDING = 2e-6  # Relative, of a summed log-probability in float32.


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


def summed_logps(scores: Scores) -> jax.Array:
    """[pairs, 2]: of the chosen answer, and of the rejected one."""
    return jnp.stack([scores.chosen_logps, scores.rejected_logps], axis=1) * scores.lengths


def gains(scores: Scores) -> jax.Array:
    """[pairs, 2]: how much likelier each answer is than under the reference model, in logs."""
    if scores.reference is None:
        raise ValueError("This loss needs ref_chosen_logps and ref_rejected_logps in the batch.")
    return summed_logps(scores) - scores.reference


def reward_metrics(
    chosen: Array, rejected: Array, scores: Scores, totals: Totals, beta: "float | Array"
) -> Metrics:
    """All that a loss on pairs logs, from its rewards, each [pairs]."""
    # At the start a model equals its reference, and rounding must not decide those ties.
    noise = 0 if scores.reference is None else beta * _ROUNDING * -scores.reference.sum(axis=1)
    per_pair = {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected + noise,
    }
    metrics = chosen_metrics(scores, totals) | pair_metrics(scores, totals)
    return metrics | {name: pair_mean(values, scores, totals) for name, values in per_pair.items()}
