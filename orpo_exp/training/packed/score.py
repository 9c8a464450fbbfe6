"""Scores examples with no gradient: for evaluation, and for a reference model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from orpo_exp.console import progress_bar
from orpo_exp.losses import LossConfig
from orpo_exp.models.architecture import Architecture
from orpo_exp.parallel.mesh import compiler_options, lowered, place_rows, sharding
from orpo_exp.parallel.programs import Programs, paced
from orpo_exp.parallel.stopping import stop_if_asked
from orpo_exp.training.packed.forward import run_model
from orpo_exp.training.packed.pack import Row, lay_out
from orpo_exp.training.packed.row_plan import Planner, Shape
from orpo_exp.training.packed.sharing import Sharing
from orpo_exp.trees.example import Example
from orpo_exp.types import Array, TokenRows, Weights

_AT_ONCE = 64  # Examples for each device. Enough to pack well, and few enough to plan quickly.


class Scored(NamedTuple):
    """One example's log-probabilities."""

    answers: list[np.ndarray]  # Each token's, or if the loss doesn't need those, just their sum.
    context: list[float]  # Summed over each span that is in the NLL's scope, and otherwise 0.
    correct: list[float]  # How many of each answer's tokens were the model's first guess.
    are_rewards: bool = False  # A reward model gives each answer one score, and no more.

    @property
    def sums(self) -> list[float]:
        return [float(answer.sum(dtype=np.float64)) for answer in self.answers]


@dataclass(frozen=True)
class Scorer:
    architecture: Architecture
    mesh: Mesh
    loss: LossConfig
    planner: Planner
    programs: Programs

    def score(self, weights: Weights, examples: Sequence[Example], label: str = "") -> list[Scored]:
        """With a `label`, it shows a bar and lets a signal stop it."""
        scored: list[Scored] = []
        stride = _AT_ONCE * self.planner.devices
        # `disable=None` keeps a bar inside the training bar out of log files.
        quiet = None if label else True
        with progress_bar(
            label, "examples", total=len(examples), leave=False, disable=quiet
        ) as bar:
            for start in range(0, len(examples), stride):
                if label:
                    stop_if_asked()
                scored += self._score_some(weights, examples[start : start + stride])
                bar.update(len(scored) - start)
        return scored

    def lower(self) -> Any:
        """The program for the longest row."""
        rows = self._lay_out([[]] * self.planner.devices, self.planner.shapes[-1])
        inputs = place_rows(self._inputs(rows, [[]] * len(rows)), self.mesh, abstract=True)
        return lowered(self._program(2), self.mesh, self.architecture.shapes(self.mesh), *inputs)

    def _score_some(self, weights: Weights, examples: Sequence[Example]) -> list[Scored]:
        sharing = Sharing(examples, self._has_encoder)
        program = self._program(open_states_for(self.architecture, sharing))
        queued = []
        for microbatch in self.planner.plan(sharing):
            own = [[examples[place] for place in row] for row in microbatch.rows]
            rows = self._lay_out(own, microbatch.shape)
            with jax.set_mesh(self.mesh):
                outputs = paced(program(weights, *place_rows(self._inputs(rows, own), self.mesh)))
            queued.append((microbatch.rows, rows, outputs))
        scored = {}
        for places, rows, outputs in queued:
            for row_places, row, *found in zip(places, rows, *jax.device_get(outputs), strict=True):
                for place, slots in zip(row_places, row.slots, strict=True):
                    scored[place] = self._scored(examples[place], slots, *found)
        return [scored[place] for place in range(len(examples))]

    def _scored(
        self, example: Example, slots: list[np.ndarray], logprobs: np.ndarray, guesses: np.ndarray
    ) -> Scored:
        context, answers = slots[: len(example.context)], slots[len(example.context) :]
        if self.loss.trains_score_head:
            answers = [own[-1:] for own in answers]
        by_answer = [logprobs[own] for own in answers]
        if not self.loss.needs_tokens:
            by_answer = [x.sum(dtype=np.float64, keepdims=True).astype("f4") for x in by_answer]
        in_scope = self.loss.in_scope
        sums = [
            float(in_scope[span.role] * logprobs[own].sum(dtype=np.float64))
            for span, own in zip(example.context, context, strict=True)
        ]
        correct = [float(guesses[own].sum()) for own in answers]
        return Scored(by_answer, sums, correct, self.loss.trains_score_head)

    def _lay_out(self, rows: Sequence[Sequence[Example]], shape: Shape) -> list[Row]:
        return [lay_out(examples, shape, self._has_encoder) for examples in rows]

    def _inputs(self, rows: list[Row], examples: Sequence[Sequence[Example]]) -> tuple:
        """The model's inputs, the targets, and which of those are wanted."""
        found, in_scope = [], self.loss.in_scope
        for row, own in zip(rows, examples, strict=True):
            wanted = np.zeros(len(row.targets), bool)
            for example, by_span in zip(own, row.slots, strict=True):
                for span, slots in zip(example.spans, by_span, strict=True):
                    wanted[slots] |= in_scope[span.role] > 0
            found.append((row.inputs, row.targets, wanted))
        return jax.tree.map(lambda *arrays: np.stack(arrays), *found)

    def _program(self, open_states: int) -> Any:
        return self.programs.get(_jit_score, self.architecture, self.mesh, open_states)

    @property
    def _has_encoder(self) -> bool:
        return self.architecture.spec.encoder is not None


def open_states_for(architecture: Architecture, sharing: Sharing) -> int:
    """It rises in steps of two, and only for a model with the delta rule, to save compiles."""
    has_states = any(stack.spec.delta is not None for stack in architecture.spec.stacks)
    return 2 * -(-sharing.open_states // 2) if has_states else 2


def _jit_score(architecture: Architecture, mesh: Mesh, open_states: int) -> Any:
    def score_microbatch(
        weights: Weights, inputs: TokenRows, targets: Array, wanted: Array
    ) -> tuple[jax.Array, jax.Array]:
        outputs = run_model(architecture.bind(*weights), inputs, targets, wanted, open_states)
        return outputs.logprobs, outputs.is_first_guess

    return jax.jit(
        score_microbatch, out_shardings=sharding(mesh), compiler_options=compiler_options(mesh)
    )
