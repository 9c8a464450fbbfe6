"""LD-DPO (Liu et al., 2024): tokens beyond the shorter answer's length count for less."""

import jax
import jax.numpy as jnp

NEEDS_REFERENCE = True
NEEDS_TOKENS = True


def loss(scores, totals, *, beta, alpha=0.5):
    gains = scores.token_logps - scores.reference_token_logps  # [pairs, 2, tokens]
    shorter = scores.lengths.min(axis=1)[:, None, None]
    weights = jnp.where(jnp.arange(gains.shape[-1]) < shorter, 1, alpha)
    chosen, rejected = beta * (weights * gains).sum(axis=-1).T
    return {
        "loss": -jax.nn.log_sigmoid(chosen - rejected),
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
    }
