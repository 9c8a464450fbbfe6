"""A layout is the host's side of a step: it turns examples into arrays, and runs compiled code.

Layouts change memory and speed, never the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from orpo_exp.losses import LossConfig
from orpo_exp.models.architecture import Architecture
from orpo_exp.parallel.mesh import place, row_count, sharding
from orpo_exp.parallel.programs import Programs
from orpo_exp.training.optimizers import Optimizer
from orpo_exp.training.state import TrainState, abstract_state
from orpo_exp.types import Array, Example, Scores, Totals, Weights


class Workload(NamedTuple):
    """The examples that will come, as [examples, 3] lengths of prompt, chosen and rejected."""

    trained: np.ndarray
    scored: np.ndarray  # Those that are only scored, as well as the trained ones.
    batch_size: int

    def batches(self, most: int) -> np.ndarray:
        """[steps, batch_size, 3]: the lengths of some steps, the same on every host."""
        random, size = np.random.RandomState(0), len(self.trained)
        steps = max(2, min(most, 32 * most // self.batch_size))
        epochs = [random.permutation(size) for _ in range(-(-steps * self.batch_size // size))]
        return self.trained[np.concatenate(epochs)[: steps * self.batch_size].reshape(steps, -1)]


class Call(NamedTuple):
    """One compiled call of a step. Equal ones run the same program."""

    slots: int  # On each device that has rows of its own.
    shape: Any  # The layout's own description.


@dataclass
class Layout(ABC):
    architecture: Architecture
    mesh: Mesh
    loss: LossConfig
    limit: int  # The slots that a device holds at once.
    workload: Workload
    optimizer: Optimizer = field(default_factory=Optimizer)
    programs: Programs = field(default_factory=Programs)
    reserved_gib: float = 0.0  # What another model takes of each device.

    def __post_init__(self) -> None:
        self.devices = row_count(self.mesh)
        self.has_encoder = self.architecture.spec.encoder is not None

    @property
    def is_compiled(self) -> bool:
        """Whether an earlier trial is known to have compiled this step."""
        return False

    def prepare(self, batches: Iterable[Sequence[Example]]) -> None:  # noqa: B027
        """A chance to compile, up front, the shapes that these batches will need."""

    def release(self) -> None:  # noqa: B027
        """Free what is kept from step to step."""

    @abstractmethod
    def train_step(
        self,
        state: TrainState,
        examples: Sequence[Example],
        reference: np.ndarray | None,
        beta: float,
        rate: float | None,
    ) -> tuple[TrainState, dict[str, Any]]:
        """Consumes `state`. The devices may still be at work when this returns."""

    @abstractmethod
    def score(self, weights: Weights, examples: Sequence[Example]) -> Scores:
        """NumPy scores, in the order of `examples`."""

    @abstractmethod
    def calls(self, lengths: np.ndarray) -> list[Call]:
        """What a step of examples with these lengths, [examples, 3], would run."""

    @abstractmethod
    def largest_call(self) -> Call:
        """The one that needs the most memory."""

    @abstractmethod
    def compiled(self, call: Call) -> Any: ...

    @abstractmethod
    def other_programs(self) -> dict[str, Any]:
        """Lowered, by what they do: the largest one that scores, and any that ends a step."""

    @abstractmethod
    def real_slots(self, lengths: np.ndarray) -> int: ...

    def token_fill(self, lengths: np.ndarray, calls: Sequence[Call]) -> float:
        return self.real_slots(lengths) / (self.devices * sum(call.slots for call in calls))

    @property
    def device(self) -> Any:
        return self.mesh.devices.flat[0]

    def abstract_state(self) -> TrainState:
        return abstract_state(self.architecture, self.mesh, self.optimizer)

    def rows(self, arrays: Any, abstract: bool = False) -> Any:
        """Give each device its rows of every [rows, ...] array."""

        def put(x: np.ndarray) -> Any:
            where = sharding(self.mesh, ("rows",), x.shape[:1])
            if abstract:
                return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where)
            return place(x, where)

        return jax.tree.map(put, arrays)

    def totals(self, lengths: np.ndarray) -> Totals:
        counts = np.array([len(lengths), *lengths[:, :2].sum(axis=0, dtype=np.int64)])
        return step_totals(counts, self.loss, self.has_encoder)

    def trained_part(self, examples: Sequence[Example]) -> Sequence[Example]:
        if self.loss.needs_pairs:
            return examples
        return [example._replace(rejected_ids=example.rejected_ids[:0]) for example in examples]


def default_microbatch_tokens(platform: str) -> int:
    return 1024 if platform == "cpu" else 4096


def step_totals(counts: Array, loss: LossConfig, has_encoder: bool) -> Totals:
    """`counts` is [3]: the pairs, their prompts' tokens, and their chosen answers'."""
    pairs, prompts, chosen = counts
    in_prompts = prompts - pairs if loss.scores_prompt and not has_encoder else 0
    return Totals(*(count.astype(np.float32) for count in (pairs, in_prompts + chosen, chosen)))


def join_scores(parts: Sequence[Scores], order: Any = slice(None)) -> Scores:
    """Several microbatches' scores as one, with its pairs picked by `order`."""

    def join(*values: np.ndarray) -> np.ndarray:
        if values[0].ndim:
            return np.concatenate(values)[order]
        return np.array(np.sum(values, dtype=np.float64))

    return jax.tree.map(join, *jax.device_get([part._replace(loads=None) for part in parts]))
