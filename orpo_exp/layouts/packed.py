"""Runs steps in the packed layout: one compiled call a microbatch, then one for the update."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from orpo_exp.batch import Example, Metrics, PackedRows, Params, Scores, Totals
from orpo_exp.data.pack import Microbatch, pack, plan_rows, row_lengths, slots_needed
from orpo_exp.layouts.base import Layout, count_totals, join_scores, lengths_of
from orpo_exp.mesh import sharding
from orpo_exp.scoring import score_packed
from orpo_exp.state import TrainState, shardings_of
from orpo_exp.step import add_packed_gradients, update


class PackedLayout(Layout):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._adders: dict[int, Any] = {}  # Compiled, by row length.
        self._updater: Any = None
        self._grads: Params | None = None  # Zeros between steps, so its memory is mapped only once.

    def prepare(self, state: TrainState, batches: Iterable[Sequence[Example]]) -> None:
        for examples in batches:
            for microbatch in self._plan(self._trained(examples), sizes=4):
                self._adder(state, microbatch.length)

    def train_step(
        self, state: TrainState, examples: Sequence[Example], beta: float, rate: float
    ) -> tuple[TrainState, dict[str, float]]:
        examples = self._trained(examples)
        totals = count_totals(lengths_of(examples), self.loss)
        plan = self._plan(examples, sizes=4)
        grads = self._grads or jax.tree.map(jnp.zeros_like, state.params)
        shares = []
        for microbatch in plan:
            add = self._adder(state, microbatch.length)
            rows = self._rows(examples, microbatch)
            grads, share = add(grads, state.params, rows, totals, np.float32(beta))
            shares.append(self._paced(share))
        if self._updater is None:
            placed = (shardings_of(state), shardings_of(grads), sharding(self.mesh))
            self._updater = jax.jit(_update_and_clear, donate_argnums=(0, 1), out_shardings=placed)
        state, self._grads, updated = self._updater(state, grads, np.float32(rate))

        shares, updated = jax.device_get((shares, updated))
        metrics = {name: sum(float(share[name]) for share in shares) for name in shares[0]}
        computed = sum(microbatch.length for microbatch in plan) * self.devices
        metrics["token_fill"] = sum(map(slots_needed, examples)) / computed
        return jax.block_until_ready(state), metrics | {k: float(v) for k, v in updated.items()}

    def score(self, params: Params, examples: Sequence[Example]) -> Scores:
        parts, order, offset = [], np.empty(len(examples), np.int64), 0
        for microbatch in self._plan(examples, sizes=2):
            with jax.set_mesh(self.mesh):
                parts.append(self._paced(self._scorer(params, self._rows(examples, microbatch))))
            for pairs in microbatch.rows:
                order[pairs] = offset + np.arange(len(pairs))
                offset += microbatch.length
        return join_scores(parts, order)

    def _trained(self, examples: Sequence[Example]) -> Sequence[Example]:
        if self.loss.needs_pairs:
            return examples
        return [example._replace(rejected_ids=example.rejected_ids[:0]) for example in examples]

    def _plan(self, examples: Sequence[Example], sizes: int) -> list[Microbatch]:
        """Each of the `sizes` row lengths costs a compile, and saves empty slots."""
        lengths = row_lengths(self.limit, self._longest, sizes)
        return plan_rows(list(map(slots_needed, examples)), lengths, self.limit, self.devices)

    def _rows(self, examples: Sequence[Example], microbatch: Microbatch) -> PackedRows:
        return self.place_rows(pack(examples, microbatch, self.loss.scores_prompt))

    def _adder(self, state: TrainState, length: int) -> Any:
        if length not in self._adders:
            add = partial(add_packed_gradients, architecture=self.architecture, loss=self.loss)
            placed = (shardings_of(state.params), sharding(self.mesh))
            rows = self._rows([], Microbatch(length, [[]] * self.devices))
            one = np.ones((), np.float32)
            with jax.set_mesh(self.mesh):
                jitted = jax.jit(add, donate_argnums=0, out_shardings=placed)
                lowered = jitted.lower(state.params, state.params, rows, Totals(one, one, one), one)
                self._adders[length] = lowered.compile()
        return self._adders[length]

    @staticmethod
    def _paced(result: Any) -> Any:
        """A CPU takes a call's scratch memory when it is queued, so there we never queue ahead."""
        return jax.block_until_ready(result) if jax.default_backend() == "cpu" else result

    @cached_property
    def _longest(self) -> int:
        return int(self.lengths.sum(axis=1).max()) - 1

    @cached_property
    def _scorer(self) -> Any:
        def score(params: Params, rows: PackedRows) -> Scores:
            return score_packed(self.architecture.bind(params), rows)

        return jax.jit(score, out_shardings=sharding(self.mesh))


def _update_and_clear(
    state: TrainState, grads: Params, rate: jax.Array
) -> tuple[TrainState, Params, Metrics]:
    state, metrics = update(state, grads, rate)
    return state, jax.tree.map(jnp.zeros_like, grads), metrics
