"""One optimiser step, in either layout. Both share the loss and the update."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from orpo_exp.batch import Metrics, Params, Scores, Totals
from orpo_exp.data.pad import filler_for
from orpo_exp.losses import LossConfig, loss_shares
from orpo_exp.optim import OptimSettings
from orpo_exp.padded import Batch, Forward, padded_totals, score_padded
from orpo_exp.state import TrainState


def add_gradients(
    grads: Params,
    params: Params,
    score: Callable[[Params], Scores],
    totals: Totals,
    beta: Any,
    loss: LossConfig,
) -> tuple[Params, Metrics]:
    """Add one microbatch's share of the gradient to `grads`, and give its metrics' shares."""

    def objective(params: Params) -> tuple[jax.Array, Metrics]:
        shares = loss_shares(loss, score(params), totals, beta)
        return shares["loss"], shares

    value, backward, shares = jax.vjp(objective, params, has_aux=True)
    # Through refs each layer adds to `grads` in place, with no second copy of the gradient.
    sums = jax.tree.map(jax.new_ref, grads)
    backward.with_refs(sums)(jnp.ones_like(value))  # type: ignore[attr-defined]
    return jax.tree.map(jax.freeze, sums), shares


def update(state: TrainState, grads: Params, rate: Any) -> tuple[TrainState, Metrics]:
    metrics = {"grad_norm": optax.tree.norm(grads)}
    if rate is not None:
        metrics["learning_rate"] = jnp.asarray(rate, jnp.float32)
    return state.apply_gradients(grads, metrics["grad_norm"], rate), metrics


def orpo_step(
    state: TrainState,
    batch: Batch,
    concatenated_forward: Forward,
    beta: Any = 0.1,
    learning_rate_fn: Callable[[jax.Array], Any] | None = None,
    mode: str = "train",
    loss_config: LossConfig | None = None,
    partition_spec: PartitionSpec | None = None,
    gradient_accumulation_steps: int = 1,
) -> Any:
    """One step on a padded batch: `(state, metrics)`, or `metrics` alone for `mode="eval"`.

    `concatenated_forward` is called as `(state, batch)`, once for each microbatch. Microbatches are
    weighed by their token counts, so their number never changes the result.
    """
    if mode not in ("train", "eval"):
        raise ValueError(f"mode is {mode!r}. Use 'train' or 'eval'.")
    if gradient_accumulation_steps < 1:
        raise ValueError("gradient_accumulation_steps must be 1 or more.")
    loss = loss_config or LossConfig()
    totals = padded_totals(state, batch, loss)

    def add_microbatch(grads: Params | None, part: Batch) -> tuple[Params | None, Metrics]:
        part = _shard(part, partition_spec, state)

        def score(params: Params) -> Scores:
            return score_padded(state.replace(params=params), part, concatenated_forward, loss)

        if grads is None:
            return None, loss_shares(loss, score(state.params), totals, beta)
        return add_gradients(grads, state.params, score, totals, beta, loss)

    zeros = jax.tree.map(jnp.zeros_like, state.params) if mode == "train" else None
    grads, shares = jax.lax.scan(add_microbatch, zeros, _split(batch, gradient_accumulation_steps))
    metrics = {name: values.sum() for name, values in shares.items()}
    if grads is None:
        return metrics
    default_rate = OptimSettings().lr if state.tx is None else None
    rate = learning_rate_fn(state.step) if learning_rate_fn else default_rate
    state, update_metrics = update(state, grads, rate)
    return state, metrics | update_metrics


def _split(batch: Batch, parts: int) -> Batch:
    """[pairs, ...] to [parts, pairs / parts, ...], with filler rows to make it divide."""
    pairs = len(batch["chosen_labels"])
    size = -(-pairs // parts)
    parts = -(-pairs // size)
    split = {}
    for key, value in batch.items():
        if getattr(value, "shape", ())[:1] == (pairs,):
            spare = [(0, parts * size - pairs)] + [(0, 0)] * (value.ndim - 1)
            filled = jnp.pad(value, spare, constant_values=filler_for(key))
            split[key] = filled.reshape(parts, size, *value.shape[1:])
    return split


def _shard(batch: Batch, spec: PartitionSpec | None, state: TrainState) -> Batch:
    if spec is None:
        return batch
    axes = set(jax.tree.leaves(tuple(spec)))
    is_ours = jax.sharding.get_abstract_mesh().empty and axes <= set(state.mesh.axis_names)

    def constrain(x: jax.Array) -> jax.Array:
        fitted = PartitionSpec(*tuple(spec)[: x.ndim])
        where = NamedSharding(state.mesh, fitted) if is_ours else fitted
        return jax.lax.with_sharding_constraint(x, where)

    return jax.tree.map(constrain, batch)
