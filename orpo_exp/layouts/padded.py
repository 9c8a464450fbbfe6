"""Runs steps in the padded layout, through the functions of the Python API."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from orpo_exp.batch import Example, Metrics, Scores
from orpo_exp.data.pad import LABEL_PAD, pad_examples
from orpo_exp.data.row_plan import round_up
from orpo_exp.layouts.base import Layout, Program, join_scores, lengths_of
from orpo_exp.mesh import partition, row_count, sharding, shardings_of
from orpo_exp.padded import Batch, concatenated_forward, score_padded
from orpo_exp.state import TrainState, Weights, abstract_state
from orpo_exp.step import orpo_step

_WIDTHS = 4


class PaddedLayout(Layout):
    def train_step(
        self,
        state: TrainState,
        examples: Sequence[Example],
        reference: np.ndarray | None,
        beta: float,
        rate: float,
    ) -> tuple[TrainState, dict[str, float]]:
        examples = self.trained_part(examples)
        batch, parts = self._step_batch(examples, reference)
        with jax.set_mesh(self.mesh):
            state, found = _stepper(self.program)(
                state, self.program.rows(batch), self.knobs(beta), np.float32(rate), parts
            )
        metrics = {name: float(value) for name, value in found.items()}
        sides = 1 + self.loss.needs_pairs
        real = lengths_of(examples).sum(axis=0) @ [sides, 1, 1]
        computed = batch["chosen_labels"].size * sides * (1 + self.has_encoder)
        return jax.block_until_ready(state), metrics | {"token_fill": real / computed}

    def score(self, weights: Weights, examples: Sequence[Example]) -> Scores:
        by_length = np.argsort(-self._longest(lengths_of(examples)), kind="stable")
        left = [examples[place] for place in by_length]
        parts = []
        while left:
            width, pairs = self._shape(left[:1], self.workload.scored)
            batch = self.program.rows(pad_examples(left[:pairs], pairs, width, self.has_encoder))
            with jax.set_mesh(self.mesh):
                parts.append(jax.device_get(_scorer(self.program)(weights, batch)))
            left = left[pairs:]
        return join_scores(parts, np.argsort(by_length))

    def largest_step(self) -> list[Any]:
        lengths, pairs = self.workload.trained, self.workload.batch_size
        longest = Example(*(np.zeros(n, int) for n in lengths[self._longest(lengths).argmax()]))
        reference = np.zeros((pairs, 2)) if self.loss.needs_reference else None
        batch, parts = self._step_batch([longest] * pairs, reference)
        state, rows = abstract_state(self.architecture, self.mesh), self.program.rows(batch, True)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return [_stepper(self.program).lower(state, rows, self.knobs(0), np.float32(0), parts)]

    def _step_batch(self, examples: Sequence[Example], reference: Any) -> tuple[Batch, int]:
        """Also the number of microbatches. A short batch is filled, so that it compiles nothing."""
        width, most = self._shape(examples, self.workload.trained)
        parts = -(-self.workload.batch_size // most)
        pairs = parts * round_up(self.workload.batch_size / parts, self.devices)
        return pad_examples(examples, pairs, width, self.has_encoder, reference), parts

    def _shape(self, examples: Sequence[Example], among: np.ndarray) -> tuple[int, int]:
        """One of a few widths, and the pairs of that width that a microbatch holds."""
        unit = self._longest(among).max() / _WIDTHS
        width = round_up(math.ceil(self._longest(lengths_of(examples)).max() / unit) * unit, 16)
        return width, max(1, self.limit // (2 * width)) * self.devices

    def _longest(self, lengths: np.ndarray) -> np.ndarray:
        """[examples], the width that each needs."""
        join = np.maximum if self.has_encoder else np.add
        return join(lengths[:, 0], lengths[:, 1:].max(axis=1))


def _forward(program: Program, with_rejected: bool, state: TrainState, batch: Batch) -> tuple:
    if not with_rejected:
        batch = {key: x[:0] if key.startswith("rejected") else x for key, x in batch.items()}
    has_encoder = program.architecture.spec.encoder is not None
    return concatenated_forward(state, batch, has_encoder, LABEL_PAD, 0)


@cache
def _stepper(program: Program) -> Any:
    def padded_step(
        state: TrainState, batch: Batch, knobs: dict[str, Any], rate: jax.Array, parts: int
    ) -> tuple[TrainState, Metrics]:
        beta, loss = knobs.pop("beta"), replace(program.loss, options=knobs)
        forward = partial(_forward, program, loss.needs_pairs)
        spec = partition(program.mesh, ["rows"], [row_count(program.mesh)])
        return orpo_step(state, batch, forward, beta, lambda _: rate, "train", loss, spec, parts)

    state = abstract_state(program.architecture, program.mesh)
    placed = (shardings_of(state), sharding(program.mesh))
    return jax.jit(padded_step, static_argnums=4, donate_argnums=0, out_shardings=placed)


@cache
def _scorer(program: Program) -> Any:
    def score_microbatch(weights: Weights, batch: Batch) -> Scores:
        state = like.replace(params=weights[0], frozen=weights[1])
        return score_padded(state, batch, partial(_forward, program, True), program.loss)

    like = abstract_state(program.architecture, program.mesh)  # Scoring reads only the weights.
    return jax.jit(score_microbatch, out_shardings=sharding(program.mesh))
