"""The gradient of a packed batch, one microbatch at a time."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from orpo_exp.losses import Hyperparams, LossConfig
from orpo_exp.models.architecture import Architecture
from orpo_exp.training.gradients import Forward, accumulate_gradients
from orpo_exp.training.packed.batch import PackedBatch, Stack
from orpo_exp.training.packed.forward import packed_forward
from orpo_exp.training.packed.pack import PackedRows
from orpo_exp.types import Metrics, Params, Totals, Weights

Sums = tuple[Params | None, Metrics]  # Of the microbatches so far. Evaluation has no gradient.


def add_microbatch(
    architecture: Architecture,
    mesh: Mesh,
    loss: LossConfig,
    grads: Params | None,
    metrics: Metrics,
    weights: Weights,
    rows: PackedRows,
    totals: Totals,
    hyperparams: Hyperparams,
) -> Sums:
    def forward(params: Params) -> Forward:
        return packed_forward(architecture.bind(params, weights[1]), rows, loss)

    # The model shards its activations over the current mesh. A caller's own mesh stands.
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    with nullcontext() if has_mesh else jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        grads, shares = accumulate_gradients(grads, weights[0], forward, totals, loss, hyperparams)
    return grads, jax.tree.map(jnp.add, metrics, shares)


def over_microbatches(
    batch: PackedBatch, add: Callable[[Sums, PackedRows], Sums], sums: Sums
) -> Sums:
    """Under `jax.jit` the loops are compiled too. Otherwise only the shapes in use are."""

    def add_one(stack: Stack, place: int | jax.Array, sums: Sums) -> Sums:
        return add(sums, jax.tree.map(lambda x: x[place], stack.rows))

    for stack in batch.stacks:
        if isinstance(stack.used, jax.core.Tracer):
            sums = jax.lax.fori_loop(0, stack.used, partial(add_one, stack), sums)
        else:
            for place in range(int(stack.used)):
                sums = add_one(stack, place, sums)
    return sums
