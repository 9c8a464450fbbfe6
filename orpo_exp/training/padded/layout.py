"""Runs steps in the padded layout, through the functions of the Python API."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from orpo_exp.losses import Hyperparams, LossConfig
from orpo_exp.models.architecture import Architecture
from orpo_exp.parallel.mesh import partition, row_count, sharding, shardings_of
from orpo_exp.training.layout import Call, Layout, join_scores
from orpo_exp.training.optimizers import Optimizer
from orpo_exp.training.packed.row_plan import round_up
from orpo_exp.training.padded.collate import LABEL_PAD, pad_examples
from orpo_exp.training.padded.forward import Batch, forward_with_loads, score_padded
from orpo_exp.training.state import TrainState, abstract_state
from orpo_exp.training.step import orpo_step
from orpo_exp.types import Example, Metrics, Scores, Weights, lengths_of

_WIDTHS = 4


class PaddedLayout(Layout):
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
        (call,) = self.calls(lengths)
        pairs, width, parts = call.shape
        batch = pad_examples(examples, pairs, width, self.has_encoder, reference)
        numbers = (self.loss.hyperparams(beta), None if rate is None else np.float32(rate))
        with jax.set_mesh(self.mesh):
            state, found = self._step(state, self.rows(batch), *numbers, parts)
        return state, found | {"token_fill": self.token_fill(lengths, [call])}

    def score(self, weights: Weights, examples: Sequence[Example]) -> Scores:
        by_length = np.argsort(-self._longest(lengths_of(examples)), kind="stable")
        left = [examples[place] for place in by_length]
        parts = []
        while left:
            width, pairs = self._shape(lengths_of(left[:1]), self.workload.scored)
            batch = self.rows(pad_examples(left[:pairs], pairs, width, self.has_encoder))
            with jax.set_mesh(self.mesh):
                parts.append(jax.device_get(self._score(weights, batch)))
            left = left[pairs:]
        return join_scores(parts, np.argsort(by_length))

    def calls(self, lengths: np.ndarray) -> list[Call]:
        """One, which loops over its microbatches. A short batch is filled, to compile nothing."""
        width, most = self._shape(lengths, self.workload.trained)
        parts = -(-self.workload.batch_size // most)
        pairs = parts * round_up(self.workload.batch_size / parts, self.devices)
        copies = (1 + self.loss.needs_pairs) * (1 + self.has_encoder)
        return [Call(pairs // self.devices * width * copies, (pairs, width, parts))]

    def largest_call(self) -> Call:
        return self.calls(self.workload.trained)[0]

    def compiled(self, call: Call) -> Any:
        pairs, width, parts = call.shape
        reference = np.zeros((1, 2)) if self.loss.needs_reference else None
        inputs = (self.abstract_state(), self._abstract_batch(pairs, width, reference))
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            lowered = self._step.lower(*inputs, self.loss.hyperparams(1), np.float32(0), parts)
        return lowered.compile()

    def other_programs(self) -> dict[str, Any]:
        width, pairs = self._shape(self.workload.scored, self.workload.scored)
        inputs = (self.architecture.shapes(self.mesh), self._abstract_batch(pairs, width))
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return {"evaluation": self._score.lower(*inputs)}

    def real_slots(self, lengths: np.ndarray) -> int:
        return int(lengths.sum(axis=0) @ [1 + self.loss.needs_pairs, 1, 1])

    def _abstract_batch(self, pairs: int, width: int, reference: Any = None) -> Batch:
        example = Example(*np.zeros((3, 1), int))
        return self.rows(pad_examples([example], pairs, width, self.has_encoder, reference), True)

    @property
    def _score(self) -> Any:
        return self.programs.get(_jit_score, self.architecture, self.mesh, self.loss.nll_scope)

    @property
    def _step(self) -> Any:
        loss = self.loss.compiled_part
        return self.programs.get(_jit_step, self.architecture, self.mesh, loss, self.optimizer)

    def _shape(self, lengths: np.ndarray, among: np.ndarray) -> tuple[int, int]:
        """One of a few widths, and the pairs of that width that a microbatch holds."""
        unit = self._longest(among).max() / _WIDTHS
        width = round_up(math.ceil(self._longest(lengths).max() / unit) * unit, 16)
        return width, max(1, self.limit // (2 * width)) * self.devices

    def _longest(self, lengths: np.ndarray) -> np.ndarray:
        """[examples], the width that each needs."""
        join = np.maximum if self.has_encoder else np.add
        return join(lengths[:, 0], lengths[:, 1:].max(axis=1))


def _forward(with_rejected: bool, state: TrainState, batch: Batch) -> tuple:
    if not with_rejected:
        batch = {key: x[:0] if key.startswith("rejected") else x for key, x in batch.items()}
    has_encoder = state.architecture.spec.encoder is not None
    return forward_with_loads(state, batch, has_encoder, LABEL_PAD, 0)


def _jit_step(
    architecture: Architecture, mesh: Mesh, loss: LossConfig, optimizer: Optimizer
) -> Any:
    def padded_step(
        state: TrainState, batch: Batch, hyperparams: Hyperparams, rate: Any, parts: int
    ) -> tuple[TrainState, Metrics]:
        beta, forward = hyperparams.pop("beta"), partial(_forward, loss.needs_pairs)
        whole = replace(loss, options={**loss.options, **hyperparams})
        spec = partition(mesh, ["rows"], [row_count(mesh)])
        return orpo_step(state, batch, forward, beta, lambda _: rate, "train", whole, spec, parts)

    placed = (shardings_of(abstract_state(architecture, mesh, optimizer)), sharding(mesh))
    return jax.jit(padded_step, static_argnums=4, donate_argnums=0, out_shardings=placed)


def _jit_score(architecture: Architecture, mesh: Mesh, nll_scope: str) -> Any:
    def score_microbatch(weights: Weights, batch: Batch) -> Scores:
        state = like.replace(params=weights[0], frozen=weights[1])
        return score_padded(state, batch, partial(_forward, True), LossConfig(nll_scope))

    like = abstract_state(architecture, mesh, Optimizer())  # Scoring reads only the weights.
    return jax.jit(score_microbatch, out_shardings=sharding(mesh))
