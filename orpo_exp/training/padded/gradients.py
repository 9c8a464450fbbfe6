"""The gradient of a padded batch, one microbatch at a time."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from orpo_exp.losses import Hyperparams, LossConfig
from orpo_exp.training.gradients import Forward, accumulate_gradients
from orpo_exp.training.padded.collate import filler_for
from orpo_exp.training.padded.forward import Batch, PaddedForward, padded_totals, score_padded
from orpo_exp.training.state import TrainState
from orpo_exp.types import Metrics, Params


def padded_gradients(
    state: TrainState,
    batch: Batch,
    loss: LossConfig,
    hyperparams: Hyperparams,
    is_training: bool,
    forward: PaddedForward,
    spec: PartitionSpec | None,
    microbatches: int,
) -> tuple[Params | None, Metrics]:
    totals = padded_totals(state, batch, loss)

    def add_microbatch(grads: Params | None, part: Batch) -> tuple[Params | None, Metrics]:
        part = _shard(part, spec, state)

        def score(params: Params) -> Forward:
            return score_padded(state.replace(params=params), part, forward, loss)

        return accumulate_gradients(grads, state.params, score, totals, loss, hyperparams)

    zeros = jax.tree.map(jnp.zeros_like, state.params) if is_training else None
    grads, shares = jax.lax.scan(add_microbatch, zeros, _split(batch, microbatches))
    return grads, {name: values.sum(axis=0) for name, values in shares.items()}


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
