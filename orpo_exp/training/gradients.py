"""One microbatch's share of a step's gradient, in either layout."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from orpo_exp.losses import Hyperparams, LossConfig
from orpo_exp.losses.shares import weighted_shares
from orpo_exp.training.expert_load import LOADS
from orpo_exp.types import Array, Metrics, Params, Scores, Totals


class Forward(NamedTuple):
    """What a forward pass over a microbatch gives."""

    scores: Scores
    weights: Array  # [groups]
    loads: "Array | None"  # [layers, experts]


def accumulate_gradients(
    grads: Params | None,
    params: Params,
    forward: Callable[[Params], Forward],
    totals: Totals,
    loss: LossConfig,
    hyperparams: Hyperparams,
) -> tuple[Params | None, Metrics]:
    """Adds to `grads`, and gives the metrics' shares. With no `grads` it only evaluates."""

    def objective(params: Params) -> tuple[jax.Array, Metrics]:
        scores, weights, loads = forward(params)
        shares = weighted_shares(loss, scores, weights, totals, hyperparams)
        if loads is not None:
            shares[LOADS] = jnp.asarray(loads)
        return shares["loss"], shares

    if grads is None:
        return None, objective(params)[1]
    value, backward, shares = jax.vjp(objective, params, has_aux=True)
    # Through refs each layer adds to `grads` in place, with no second copy of the gradient.
    sums = jax.tree.map(jax.new_ref, grads)
    backward.with_refs(sums)(jnp.ones_like(value))  # type: ignore[attr-defined]
    return jax.tree.map(jax.freeze, sums), shares
