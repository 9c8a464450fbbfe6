"""One microbatch's share of a step's gradient, in either layout."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from orpo_exp.losses import Hyperparams, LossConfig, loss_shares
from orpo_exp.training.expert_load import LOADS
from orpo_exp.types import Metrics, Params, Scores, Totals


def accumulate_gradients(
    grads: Params | None,
    params: Params,
    score: Callable[[Params], Scores],
    totals: Totals,
    loss: LossConfig,
    hyperparams: Hyperparams,
) -> tuple[Params | None, Metrics]:
    """Adds to `grads`, and gives the metrics' shares. With no `grads` it only evaluates."""

    def objective(params: Params) -> tuple[jax.Array, Metrics]:
        scores = score(params)
        shares = loss_shares(loss, scores, totals, hyperparams)
        if scores.loads is not None:
            shares[LOADS] = jnp.asarray(scores.loads)
        return shares["loss"], shares

    if grads is None:
        return None, objective(params)[1]
    value, backward, shares = jax.vjp(objective, params, has_aux=True)
    # Through refs each layer adds to `grads` in place, with no second copy of the gradient.
    sums = jax.tree.map(jax.new_ref, grads)
    backward.with_refs(sums)(jnp.ones_like(value))  # type: ignore[attr-defined]
    return jax.tree.map(jax.freeze, sums), shares
