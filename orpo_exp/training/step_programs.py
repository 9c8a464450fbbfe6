"""The compiled parts of a step: adding a microbatch's gradient, and the update."""

from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from orpo_exp.losses import Hyperparams, LossConfig
from orpo_exp.losses.shares import zero_metrics
from orpo_exp.models.architecture import Architecture
from orpo_exp.parallel.mesh import (
    LEAF_BY_LEAF,
    compiler_options,
    lowered,
    place_rows,
    sharding,
    shardings_of,
)
from orpo_exp.parallel.programs import Programs, paced
from orpo_exp.training.expert_load import zero_loads
from orpo_exp.training.optimizers import Optimizer
from orpo_exp.training.packed.gradients import Sums, add_microbatch
from orpo_exp.training.packed.pack import PackedRows
from orpo_exp.training.state import TrainState, abstract_state
from orpo_exp.types import Metrics, Params, Totals, Weights

_add_microbatch = jax.jit(add_microbatch, static_argnums=(0, 1, 2), donate_argnums=3)
_apply_gradients = jax.jit(TrainState.apply_gradients)


class StepPrograms:
    """For any caller. They can be traced, and they leave the caller's state as it was."""

    def __init__(self, architecture: Architecture, mesh: Mesh, loss: LossConfig) -> None:
        self.architecture, self.mesh, self.loss = architecture, mesh, loss.compiled_part
        self.zero_metrics: dict[str, Any] = zero_loads(architecture.spec)
        self._hyperparams = loss.hyperparams(1)
        self.zero_metrics |= zero_metrics(loss, self._hyperparams)

    def zero_gradients(self, state: TrainState) -> Params:
        return jax.tree.map(jnp.zeros_like, state.params)

    def add(
        self,
        sums: Sums,
        rows: PackedRows,
        weights: Weights,
        totals: Totals,
        hyperparams: Hyperparams,
    ) -> Sums:
        fixed = (self.architecture, self.mesh, self.loss)
        return _add_microbatch(*fixed, *sums, weights, rows, totals, hyperparams)

    def update(self, state: TrainState, grads: Params, rate: Any) -> tuple[TrainState, Metrics]:
        return _apply_gradients(state, grads, rate)


class InPlacePrograms(StepPrograms):
    """For a `Trainer`. They are compiled ahead, and reuse the state's and the gradient's memory."""

    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        loss: LossConfig,
        optimizer: Optimizer,
        programs: Programs,
    ) -> None:
        super().__init__(architecture, mesh, loss)
        self._zeros = programs.get(_jit_zeros, architecture, mesh)
        self.jitted_update = programs.get(_jit_update, architecture, mesh, optimizer)
        options = frozenset(self._hyperparams)
        self.compiled = programs.get(_by_shape, architecture, mesh, self.loss, options)
        self._grads: Params | None = None  # Zeros between steps, so its memory is mapped once.

    def zero_gradients(self, state: TrainState) -> Params:
        grads, self._grads = self._grads, None
        return grads or self._zeros()

    def add(
        self,
        sums: Sums,
        rows: PackedRows,
        weights: Weights,
        totals: Totals,
        hyperparams: Hyperparams,
    ) -> Sums:
        (program,) = self.compile([rows])
        grads, metrics = program(*sums, weights, place_rows(rows, self.mesh), totals, hyperparams)
        return grads, paced(metrics)

    def update(self, state: TrainState, grads: Params, rate: Any) -> tuple[TrainState, Metrics]:
        state, self._grads, metrics = self.jitted_update(state, grads, rate)
        return state, metrics

    def release(self) -> None:
        self._grads = None

    def compile(self, microbatches: Iterable[PackedRows]) -> list[Any]:
        """Tracing needs the interpreter and compiling doesn't, so one shape's overlaps the next."""
        found = []
        with ThreadPoolExecutor(2) as pool:
            for rows in microbatches:
                leaves, structure = jax.tree.flatten(rows)
                key = (structure, *(leaf.shape for leaf in leaves))
                if key not in self.compiled:
                    self.compiled[key] = pool.submit(self.lower(rows).compile)
                found.append(self.compiled[key])
        return [future.result() for future in found]

    def lower(self, rows: PackedRows) -> Any:
        weights, everywhere = self.architecture.shapes(self.mesh), sharding(self.mesh)
        like = partial(jax.ShapeDtypeStruct, dtype=jnp.float32, sharding=everywhere)
        metrics = {name: like(zero.shape) for name, zero in self.zero_metrics.items()}
        totals = Totals(*np.ones(len(Totals._fields), np.float32))
        add = jax.jit(
            partial(add_microbatch, self.architecture, self.mesh, self.loss),
            donate_argnums=0,
            out_shardings=(shardings_of(weights[0]), everywhere),
            compiler_options=compiler_options(self.mesh),
        )
        abstract_rows = place_rows(rows, self.mesh, abstract=True)
        arguments = (weights[0], metrics, weights, abstract_rows, totals, self._hyperparams)
        return lowered(add, self.mesh, *arguments)


def _by_shape(*all_else_that_decides_a_program: Hashable) -> dict[Hashable, Future]:
    return {}


def _jit_update(architecture: Architecture, mesh: Mesh, optimizer: Optimizer) -> Any:
    def update_and_clear(
        state: TrainState, grads: Params, rate: jax.Array | None
    ) -> tuple[TrainState, Params, Metrics]:
        state, metrics = state.apply_gradients(grads, rate)
        return state, jax.tree.map(jnp.zeros_like, grads), metrics

    state = shardings_of(abstract_state(architecture, mesh, optimizer))
    placed = (state, state.params, sharding(mesh))
    return jax.jit(
        update_and_clear, donate_argnums=(0, 1), out_shardings=placed, compiler_options=LEAF_BY_LEAF
    )


def _jit_zeros(architecture: Architecture, mesh: Mesh) -> Any:
    def zero_gradients() -> Params:
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), params)

    params = architecture.shapes(mesh)[0]
    return jax.jit(zero_gradients, out_shardings=shardings_of(params))
