"""Runs steps in the packed layout: one compiled call a microbatch, then one for the update."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from orpo_exp.allocator import release_memory
from orpo_exp.batch import Example, Metrics, PackedRows, Params, Scores, Totals
from orpo_exp.data.pack import pack, pack_reference
from orpo_exp.data.row_plan import (
    Microbatch,
    Shape,
    plan_rows,
    plan_two_streams,
    row_lengths,
    two_stream_shapes,
)
from orpo_exp.layouts.base import Layout, Program, join_scores, lengths_of
from orpo_exp.mesh import LEAF_BY_LEAF, local_rows, sharding, shardings_of
from orpo_exp.scoring import score_packed
from orpo_exp.state import TrainState, Weights, abstract_state
from orpo_exp.step import add_gradients, update

_TRAINING_SHAPES = 4
# XLA's matrix library is its fastest for products, and slower than XLA's own code for the rest.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
_adders: dict[tuple[Program, Shape], Future] = {}  # They outlive a run, for a sweep's next trial.


class PackedLayout(Layout):
    _grads: Params | None = None  # Zeros between steps, so that its memory is mapped only once.

    def prepare(self, batches: Iterable[Sequence[Example]]) -> None:
        wanted: set[Shape] = set()
        for examples in batches:
            if len(wanted) < len(self._training_shapes):
                plan = self._plan(self.trained_part(examples), self._training_shapes)
                wanted |= {microbatch.shape for microbatch in plan}
        self._compile(sorted(wanted))
        release_memory()  # The compiler's.

    def release(self) -> None:
        self._grads = None

    def train_step(
        self,
        state: TrainState,
        examples: Sequence[Example],
        reference: np.ndarray | None,
        beta: float,
        rate: float,
    ) -> tuple[TrainState, dict[str, float]]:
        examples = self.trained_part(examples)
        lengths, plan = lengths_of(examples), self._plan(examples, self._training_shapes)
        self._compile([microbatch.shape for microbatch in plan])
        totals, knobs, shares = self.totals(lengths), self.knobs(beta), []
        grads = self._grads or _zeroer(self.program)()
        for microbatch in plan:
            add = _adders[self.program, microbatch.shape].result()
            rows = self.program.rows(self._pack(examples, microbatch, reference))
            grads, share = add(grads, state.weights, rows, totals, knobs)
            shares.append(_paced(share))
        state, self._grads, updated = _updater(self.program)(state, grads, np.float32(rate))

        shares, updated = jax.device_get((shares, updated))
        metrics = {name: sum(float(share[name]) for share in shares) for name in shares[0]}
        computed = sum(sum(microbatch.shape) for microbatch in plan) * self.devices
        metrics["token_fill"] = float(self._sizes(lengths).sum() / computed)
        return jax.block_until_ready(state), metrics | {k: float(v) for k, v in updated.items()}

    def score(self, weights: Weights, examples: Sequence[Example]) -> Scores:
        parts, order, offset = [], np.empty(len(examples), np.int64), 0
        for microbatch in self._plan(examples, self._scoring_shapes):
            rows = self.program.rows(self._pack(examples, microbatch))
            with jax.set_mesh(self.mesh):
                parts.append(_paced(_scorer(self.architecture, self.mesh)(weights, rows)))
            for pairs in microbatch.rows:
                order[pairs] = offset + np.arange(len(pairs))
                offset += microbatch.shape.length
        return join_scores(parts, order)

    def largest_step(self) -> list[Any]:
        state = abstract_state(self.architecture, self.mesh)
        updater = _updater(self.program).lower(state, state.params, np.float32(0))
        return [self._lower(self._training_shapes[-1]), updater]

    def _sizes(self, lengths: np.ndarray) -> np.ndarray:
        """The slots that each pair takes: [pairs], or [pairs, 2] with an encoder's beside them."""
        answers = lengths[:, 1] + lengths[:, 2]
        if self.has_encoder:
            return np.stack([answers, lengths[:, 0]], axis=1)
        return answers + lengths[:, 0] - 1

    def _shapes(self, lengths: np.ndarray, count: int) -> list[Shape]:
        sizes, batch = self._sizes(lengths), self.workload.batch_size
        if self.has_encoder:
            return two_stream_shapes(sizes, self.limit, count)
        return list(map(Shape, row_lengths(sizes, batch, self.devices, self.limit, count)))

    @cached_property
    def _training_shapes(self) -> list[Shape]:
        return self._shapes(self.workload.trained, _TRAINING_SHAPES)

    @cached_property
    def _scoring_shapes(self) -> list[Shape]:
        return self._shapes(self.workload.scored, 1)

    def _plan(self, examples: Sequence[Example], shapes: list[Shape]) -> list[Microbatch]:
        sizes = self._sizes(lengths_of(examples))
        if self.has_encoder:
            return plan_two_streams(sizes, shapes, self.devices)
        return plan_rows(sizes.tolist(), [s.length for s in shapes], self.limit, self.devices)

    def _pack(
        self, examples: Sequence[Example], microbatch: Microbatch, reference: Any = None
    ) -> PackedRows:
        """Other hosts' rows stay empty: no device of ours reads them."""
        ours, encoder = local_rows(self.mesh), self.architecture.spec.encoder
        rows = [pairs if row in ours else [] for row, pairs in enumerate(microbatch.rows)]
        microbatch = microbatch._replace(rows=rows)
        start = None if encoder is None else encoder.start_id
        packed = pack(examples, microbatch, self.loss.scores_prompt, start)
        if reference is None:
            return packed
        return packed._replace(reference=pack_reference(reference, microbatch))

    def _compile(self, shapes: Iterable[Shape]) -> None:
        """Tracing needs the interpreter and compiling doesn't, so one shape's overlaps the next."""
        with ThreadPoolExecutor(2) as pool:
            for shape in shapes:
                if (self.program, shape) not in _adders:
                    _adders[self.program, shape] = pool.submit(self._lower(shape).compile)

    def _lower(self, shape: Shape) -> Any:
        weights = self.architecture.shapes(self.mesh)
        reference = np.zeros((0, 2)) if self.loss.needs_reference else None
        empty = self._pack([], Microbatch(shape, [[]] * self.devices), reference)
        inputs = (self.program.rows(empty, abstract=True), self.totals(np.ones((1, 3), int)))
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return _adder(self.program).lower(weights[0], weights, *inputs, self.knobs(0))


def _paced(result: Any) -> Any:
    """A CPU takes a call's scratch memory when it is queued, so there we never queue ahead."""
    return jax.block_until_ready(result) if jax.default_backend() == "cpu" else result


@cache
def _adder(program: Program) -> Any:
    def add_microbatch(
        grads: Params, weights: Weights, rows: PackedRows, totals: Totals, knobs: dict[str, Any]
    ) -> tuple[Params, Metrics]:
        def score(params: Params) -> Scores:
            return score_packed(program.architecture.bind(params, weights[1]), rows)

        beta, loss = knobs.pop("beta"), replace(program.loss, options=knobs)
        return add_gradients(grads, weights[0], score, totals, beta, loss)

    options = _CPU_OPTIONS if program.mesh.devices.flat[0].platform == "cpu" else None
    placed = (shardings_of(program.architecture.shapes(program.mesh)[0]), sharding(program.mesh))
    return jax.jit(add_microbatch, donate_argnums=0, out_shardings=placed, compiler_options=options)


@cache
def _updater(program: Program) -> Any:
    def update_and_clear(
        state: TrainState, grads: Params, rate: jax.Array
    ) -> tuple[TrainState, Params, Metrics]:
        state, metrics = update(state, grads, rate)
        return state, jax.tree.map(jnp.zeros_like, grads), metrics

    state = shardings_of(abstract_state(program.architecture, program.mesh))
    placed = (state, state.params, sharding(program.mesh))
    return jax.jit(
        update_and_clear, donate_argnums=(0, 1), out_shardings=placed, compiler_options=LEAF_BY_LEAF
    )


@cache
def _zeroer(program: Program) -> Any:
    def zero_gradients() -> Params:
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), params)

    params = program.architecture.shapes(program.mesh)[0]
    return jax.jit(zero_gradients, out_shardings=shardings_of(params))


@cache
def _scorer(architecture: Any, mesh: Any) -> Any:
    def score_microbatch(weights: Weights, rows: PackedRows) -> Scores:
        return score_packed(architecture.bind(*weights), rows)

    return jax.jit(score_microbatch, out_shardings=sharding(mesh))
