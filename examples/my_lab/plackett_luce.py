"""DPO on whole rankings, by the Plackett-Luce model. With two answers it is DPO."""

import jax
import jax.numpy as jnp

NEEDS_REFERENCE = True
NEEDS_RANKING = True


def loss(scores, totals, *, beta):
    rewards = beta * (scores.logps * scores.lengths - scores.reference)  # [rankings, answers]
    is_answer = scores.lengths > 0
    # Each answer is picked from among itself and those that are rated lower.
    is_lower = is_answer[:, None, :] & (scores.ratings[:, None, :] < scores.ratings[:, :, None])
    is_rival = is_lower | jnp.eye(rewards.shape[1], dtype=bool)  # [rankings, answers, answers]
    among = jax.nn.logsumexp(jnp.where(is_rival, rewards[:, None, :], -jnp.inf), axis=-1)
    return jnp.where(is_answer, among - rewards, 0).sum(axis=1)
