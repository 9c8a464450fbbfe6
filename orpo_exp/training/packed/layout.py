"""Runs steps in the packed layout: one compiled call a microbatch, then one for the update."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from orpo_exp.losses import Hyperparams, LossConfig, zero_metrics
from orpo_exp.models.architecture import Architecture
from orpo_exp.parallel.allocator import release_memory
from orpo_exp.parallel.mesh import LEAF_BY_LEAF, local_rows, sharding, shardings_of
from orpo_exp.training.expert_load import zero_loads
from orpo_exp.training.layout import Call, Layout, join_scores, step_totals
from orpo_exp.training.optimizers import Optimizer
from orpo_exp.training.packed.collate import PackedBatch, packed_batch, stack
from orpo_exp.training.packed.gradients import add_microbatch
from orpo_exp.training.packed.pack import pack, slots_needed
from orpo_exp.training.packed.row_plan import (
    Microbatch,
    Shape,
    plan_rows,
    plan_two_streams,
    row_lengths,
    two_stream_shapes,
)
from orpo_exp.training.packed.score import score_packed
from orpo_exp.training.state import TrainState, abstract_state
from orpo_exp.training.step import orpo_step
from orpo_exp.types import Example, Metrics, PackedRows, Params, Scores, Weights, lengths_of

_TRAINING_SHAPES = 4
# XLA's matrix library is its fastest for products, and slower than XLA's own code for the rest.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


class PackedLayout(Layout):
    _grads: Params | None = None  # Zeros between steps, so that its memory is mapped only once.

    def prepare(self, batches: Iterable[Sequence[Example]]) -> None:
        wanted: set[Shape] = set()
        for examples in batches:
            if len(wanted) < len(self._training_shapes):
                plan = self._plan(lengths_of(self.trained_part(examples)), self._training_shapes)
                wanted |= {microbatch.shape for microbatch in plan}
        self._compile(sorted(wanted))
        release_memory()  # The compiler's.

    @property
    def is_compiled(self) -> bool:
        return bool(self._compiled)

    def release(self) -> None:
        self._grads = None

    def train_step(
        self,
        state: TrainState,
        examples: Sequence[Example],
        reference: np.ndarray | None,
        beta: float,
        rate: float | None,
    ) -> tuple[TrainState, dict[str, Any]]:
        examples = self.trained_part(examples)
        lengths = lengths_of(examples)
        plan = self._plan(lengths, self._training_shapes)
        stacks = [stack([self._pack(examples, microbatch, reference)], 1) for microbatch in plan]
        state, found = orpo_step(
            state,
            packed_batch(stacks, lengths),
            beta=beta,
            learning_rate_fn=lambda _: None if rate is None else np.float32(rate),
            loss_config=self.loss,
            _compiled=self,
        )
        return state, found | {"token_fill": self.token_fill(lengths, _calls(plan))}

    def gradients(
        self, state: TrainState, batch: PackedBatch, hyperparams: Hyperparams
    ) -> tuple[Params, Metrics]:
        microbatches = [
            jax.tree.map(itemgetter(place), rows)
            for rows, used in batch.stacks
            for place in range(int(used))
        ]
        self._compile(map(_shape_of, microbatches))
        totals = step_totals(batch.counts, self.loss, self.has_encoder)
        grads = self._grads or self.programs.get(_jit_zeros, self.architecture, self.mesh)()
        metrics: Any = self._zero_metrics
        for rows in microbatches:
            add = self._compiled[_shape_of(rows)].result()
            grads, metrics = add(
                grads, metrics, state.weights, self.rows(rows), totals, hyperparams
            )
            _paced(metrics)
        return grads, metrics

    def update(self, state: TrainState, grads: Params, rate: Any) -> tuple[TrainState, Metrics]:
        state, self._grads, metrics = self._update(state, grads, rate)
        return state, metrics

    def score(self, weights: Weights, examples: Sequence[Example]) -> Scores:
        parts, order, offset = [], np.empty(len(examples), np.int64), 0
        for microbatch in self._plan(lengths_of(examples), self._scoring_shapes):
            rows = self.rows(self._pack(examples, microbatch))
            with jax.set_mesh(self.mesh):
                parts.append(_paced(self._score(weights, rows)))
            for pairs in microbatch.rows:
                order[pairs] = offset + np.arange(len(pairs))
                offset += microbatch.shape.length
        return join_scores(parts, order)

    def calls(self, lengths: np.ndarray) -> list[Call]:
        return _calls(self._plan(lengths, self._training_shapes))

    def largest_call(self) -> Call:
        return Call(sum(self._training_shapes[-1]), self._training_shapes[-1])

    def compiled(self, call: Call) -> Any:
        self._compile([call.shape])
        return self._compiled[call.shape].result()

    def other_programs(self) -> dict[str, Any]:
        state = self.abstract_state()
        rows = self._abstract_rows(self._scoring_shapes[-1])
        update = self._update.lower(state, state.params, np.float32(0))
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return {"update": update, "evaluation": self._score.lower(state.weights, rows)}

    def real_slots(self, lengths: np.ndarray) -> int:
        return int(slots_needed(lengths, self.has_encoder).sum())

    def _shapes(self, lengths: np.ndarray, count: int) -> list[Shape]:
        sizes, batch = slots_needed(lengths, self.has_encoder), self.workload.batch_size
        if self.has_encoder:
            return two_stream_shapes(sizes, self.limit, count)
        return list(map(Shape, row_lengths(sizes, batch, self.devices, self.limit, count)))

    @cached_property
    def _training_shapes(self) -> list[Shape]:
        return self._shapes(self.workload.trained, _TRAINING_SHAPES)

    @cached_property
    def _scoring_shapes(self) -> list[Shape]:
        return self._shapes(self.workload.scored, 1)

    @cached_property
    def _zero_metrics(self) -> dict[str, Any]:
        zeros = zero_metrics(self.loss, self.loss.hyperparams(1))
        return zeros | zero_loads(self.architecture.spec)

    @cached_property
    def _local_rows(self) -> frozenset[int]:
        return local_rows(self.mesh)

    def _plan(self, lengths: np.ndarray, shapes: list[Shape]) -> list[Microbatch]:
        sizes = slots_needed(lengths, self.has_encoder)
        if self.has_encoder:
            return plan_two_streams(sizes, shapes, self.devices)
        return plan_rows(sizes.tolist(), [s.length for s in shapes], self.limit, self.devices)

    def _pack(
        self, examples: Sequence[Example], microbatch: Microbatch, reference: Any = None
    ) -> PackedRows:
        """Other hosts' rows stay empty: no device of ours reads them."""
        rows = [pairs if n in self._local_rows else [] for n, pairs in enumerate(microbatch.rows)]
        return pack(examples, microbatch._replace(rows=rows), self.has_encoder, reference)

    def _abstract_rows(self, shape: Shape, reference: Any = None) -> Any:
        return self.rows(self._pack([], Microbatch(shape, [[]] * self.devices), reference), True)

    @property
    def _score(self) -> Any:
        return self.programs.get(_jit_score, self.architecture, self.mesh, self.loss.scores_prompt)

    @property
    def _update(self) -> Any:
        return self.programs.get(_jit_update, self.architecture, self.mesh, self.optimizer)

    @property
    def _compiled(self) -> dict[Shape, Future]:
        """`add_microbatch` for each row length that has been needed."""
        return self.programs.get(_by_shape, self.architecture, self.mesh, self.loss.compiled_part)

    def _compile(self, shapes: Iterable[Shape]) -> None:
        """Tracing needs the interpreter and compiling doesn't, so one shape's overlaps the next."""
        with ThreadPoolExecutor(2) as pool:
            for shape in shapes:
                if shape not in self._compiled:
                    self._compiled[shape] = pool.submit(self._lower(shape).compile)

    def _lower(self, shape: Shape) -> Any:
        weights = self.architecture.shapes(self.mesh)
        reference = np.zeros((0, 2)) if self.loss.needs_reference else None
        rows = self._abstract_rows(shape, reference)
        like = partial(jax.ShapeDtypeStruct, dtype=jnp.float32, sharding=sharding(self.mesh))
        metrics = {name: like(zero.shape) for name, zero in self._zero_metrics.items()}
        inputs = (rows, self.totals(np.ones((1, 3), int)), self.loss.hyperparams(1))
        add = _jit_add_microbatch(self.architecture, self.mesh, self.loss.compiled_part)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return add.lower(weights[0], metrics, weights, *inputs)


def _calls(plan: list[Microbatch]) -> list[Call]:
    return [Call(sum(microbatch.shape), microbatch.shape) for microbatch in plan]


def _shape_of(rows: PackedRows) -> Shape:
    prompts = rows.inputs.prompts
    return Shape(rows.slots.shape[1], 0 if prompts is None else prompts.tokens.shape[1])


def _paced(result: Any) -> Any:
    """A CPU takes a call's scratch memory when it is queued, so there we never queue ahead."""
    return jax.block_until_ready(result) if jax.default_backend() == "cpu" else result


def _by_shape(architecture: Architecture, mesh: Mesh, loss: LossConfig) -> dict[Shape, Future]:
    return {}


def _jit_add_microbatch(architecture: Architecture, mesh: Mesh, loss: LossConfig) -> Any:
    options = _CPU_OPTIONS if mesh.devices.flat[0].platform == "cpu" else None
    placed = (shardings_of(architecture.shapes(mesh)[0]), sharding(mesh))
    add = partial(add_microbatch, architecture, loss)
    return jax.jit(add, donate_argnums=0, out_shardings=placed, compiler_options=options)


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


def _jit_score(architecture: Architecture, mesh: Mesh, scores_prompt: bool) -> Any:
    def score_microbatch(weights: Weights, rows: PackedRows) -> Scores:
        return score_packed(architecture.bind(*weights), rows, scores_prompt)

    return jax.jit(score_microbatch, out_shardings=sharding(mesh))
