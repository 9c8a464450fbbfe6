"""Runs steps in the padded layout, through the functions of the Python API."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
import optax

from orpo_exp.batch import Example, Metrics, Params, Scores
from orpo_exp.data.pack import round_up, row_lengths
from orpo_exp.data.pad import LABEL_PAD, longest_sequence, pad_examples
from orpo_exp.layouts.base import Layout, join_scores, lengths_of
from orpo_exp.mesh import partition, sharding
from orpo_exp.padded import Batch, concatenated_forward, score_padded
from orpo_exp.state import TrainState, shardings_of
from orpo_exp.step import orpo_step

_FORWARD = partial(
    concatenated_forward, is_encoder_decoder=False, label_pad_token_id=LABEL_PAD, padding_value=0
)


class PaddedLayout(Layout):
    _stepper: Any = None

    def train_step(
        self, state: TrainState, examples: Sequence[Example], beta: float, rate: float
    ) -> tuple[TrainState, dict[str, float]]:
        width, most = self._shape(examples)
        parts = -(-len(examples) // most)
        pairs = parts * round_up(-(-len(examples) // parts), self.devices)
        batch = self.place_rows(pad_examples(examples, pairs, width))
        if self._stepper is None:
            placed = (shardings_of(state), sharding(self.mesh))
            self._stepper = jax.jit(
                self._step, static_argnums=4, donate_argnums=0, out_shardings=placed
            )
        with jax.set_mesh(self.mesh):
            state, found = self._stepper(state, batch, np.float32(beta), np.float32(rate), parts)
        metrics = {name: float(value) for name, value in found.items()}
        real = lengths_of(examples).sum(axis=0) @ [2, 1, 1]
        return jax.block_until_ready(state), metrics | {"token_fill": real / (2 * pairs * width)}

    def score(self, params: Params, examples: Sequence[Example]) -> Scores:
        by_length = np.argsort([-longest_sequence(example) for example in examples], kind="stable")
        left = [examples[place] for place in by_length]
        parts = []
        while left:
            width, pairs = self._shape(left[:1])
            batch = self.place_rows(pad_examples(left[:pairs], pairs, width))
            with jax.set_mesh(self.mesh):
                parts.append(jax.device_get(self._scorer(params, batch)))
            left = left[pairs:]
        return join_scores(parts, np.argsort(by_length))

    def _shape(self, examples: Sequence[Example]) -> tuple[int, int]:
        """One of a few widths, and the pairs of that width that a microbatch holds."""
        longest = max(map(longest_sequence, examples))
        width = min(width for width in self._widths if width >= longest)
        return width, max(1, self.limit // (2 * width)) * self.devices

    @cached_property
    def _widths(self) -> list[int]:
        longest = int((self.lengths[:, 0] + self.lengths[:, 1:].max(axis=1)).max())
        return row_lengths(round_up(longest, 16), longest)

    def _step(
        self, state: TrainState, batch: Batch, beta: jax.Array, rate: jax.Array, parts: int
    ) -> tuple[TrainState, Metrics]:
        spec = partition(self.mesh, ["rows"], [self.devices])
        return orpo_step(
            state, batch, _FORWARD, beta, lambda _: rate, "train", self.loss, spec, parts
        )

    @cached_property
    def _scorer(self) -> Any:
        def score(params: Params, batch: Batch) -> Scores:
            step, tx = jax.numpy.zeros((), int), optax.identity()  # Scoring needs no optimiser.
            state = TrainState(params, None, step, self.architecture, self.mesh, tx, True)
            return score_padded(state, batch, _FORWARD, self.loss)

        return jax.jit(score, out_shardings=sharding(self.mesh))
