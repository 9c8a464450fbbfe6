"""The gradient of a packed batch, one microbatch at a time."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from orpo_exp.losses import Hyperparams, LossConfig, zero_metrics
from orpo_exp.models.architecture import Architecture
from orpo_exp.training.expert_load import zero_loads
from orpo_exp.training.gradients import accumulate_gradients
from orpo_exp.training.layout import step_totals
from orpo_exp.training.packed.collate import PackedBatch, Stack
from orpo_exp.training.packed.score import score_packed
from orpo_exp.training.state import TrainState
from orpo_exp.types import Metrics, PackedRows, Params, Scores, Totals, Weights

Sums = tuple[Params | None, Metrics]  # Of the microbatches so far. Evaluation has no gradient.


def add_microbatch(
    architecture: Architecture,
    loss: LossConfig,
    grads: Params | None,
    metrics: Metrics,
    weights: Weights,
    rows: PackedRows,
    totals: Totals,
    hyperparams: Hyperparams,
) -> Sums:
    def score(params: Params) -> Scores:
        return score_packed(architecture.bind(params, weights[1]), rows, loss.scores_prompt)

    grads, shares = accumulate_gradients(grads, weights[0], score, totals, loss, hyperparams)
    return grads, jax.tree.map(jnp.add, metrics, shares)


def packed_gradients(
    state: TrainState,
    batch: PackedBatch,
    loss: LossConfig,
    hyperparams: Hyperparams,
    is_training: bool,
) -> Sums:
    """It can be traced. Called outside `jax.jit`, it compiles each row length when it is needed."""
    has_encoder = state.architecture.spec.encoder is not None
    if has_encoder != (batch.stacks[0].rows.inputs.prompts is not None):
        raise ValueError(f"This model needs PackingCollator(is_encoder_decoder={has_encoder}).")
    if loss.needs_pairs and not batch.has_rejected:
        raise ValueError(f"The loss {loss.name} needs rejected_ids in every feature.")
    totals = step_totals(batch.counts, loss, has_encoder)
    grads = jax.tree.map(jnp.zeros_like, state.params) if is_training else None
    zeros: dict[str, Any] = zero_metrics(loss, hyperparams)
    sums: Sums = (grads, {**zero_loads(state.architecture.spec), **zeros})
    fixed = (state.architecture, state.mesh, loss.compiled_part)
    for stack in batch.stacks:
        if isinstance(stack.used, jax.core.Tracer) or stack.used:
            sums = _add_stack(*fixed, sums, state.weights, stack, totals, hyperparams)
    return sums


@partial(jax.jit, static_argnums=(0, 1, 2))
def _add_stack(
    architecture: Architecture,
    mesh: Mesh,
    loss: LossConfig,
    sums: Sums,
    weights: Weights,
    stack: Stack,
    totals: Totals,
    hyperparams: Hyperparams,
) -> Sums:
    def add(place: jax.Array, sums: Sums) -> Sums:
        rows = jax.tree.map(lambda x: x[place], stack.rows)
        # The model shards its activations over the current mesh. A caller's own mesh stands.
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        with nullcontext() if has_mesh else jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return add_microbatch(architecture, loss, *sums, weights, rows, totals, hyperparams)

    return jax.lax.fori_loop(0, stack.used, add, sums)
