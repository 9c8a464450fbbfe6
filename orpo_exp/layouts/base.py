"""What the two layouts have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from orpo_exp.batch import Example, Scores, Totals
from orpo_exp.losses import LossConfig
from orpo_exp.mesh import place, row_count, sharding
from orpo_exp.models.architecture import Architecture
from orpo_exp.state import TrainState, Weights


@dataclass(frozen=True)
class Program:
    """All that a compiled step depends on, but for shapes. Runs that share it share the step."""

    architecture: Architecture
    mesh: Mesh
    loss: LossConfig  # Without its options, which are passed as arrays.

    def rows(self, arrays: Any, abstract: bool = False) -> Any:
        """Give each device its rows of every [rows, ...] array."""

        def put(x: np.ndarray) -> Any:
            where = sharding(self.mesh, ("rows",), x.shape[:1])
            return (
                jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where)
                if abstract
                else place(x, where)
            )

        return jax.tree.map(put, arrays)


class Workload(NamedTuple):
    """The examples that will come, as [examples, 3] lengths of prompt, chosen and rejected."""

    trained: np.ndarray
    scored: np.ndarray  # Those that are only scored, as well as the trained ones.
    batch_size: int


class Layout(ABC):
    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        loss: LossConfig,
        limit: int,
        workload: Workload,
    ) -> None:
        """`limit` is the slots that a device holds at once."""
        self.architecture, self.mesh, self.loss = architecture, mesh, loss
        self.program = Program(architecture, mesh, replace(loss, options={}))
        self.limit, self.workload = limit, workload
        self.devices = row_count(mesh)
        self.has_encoder = architecture.spec.encoder is not None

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
        rate: float,
    ) -> tuple[TrainState, dict[str, float]]:
        """Consumes `state`. The step has finished on the devices when this returns."""

    @abstractmethod
    def score(self, weights: Weights, examples: Sequence[Example]) -> Scores:
        """NumPy scores, in the order of `examples`."""

    @abstractmethod
    def largest_step(self) -> list[Any]:
        """The lowered programs of the step that needs the most memory."""

    def totals(self, lengths: np.ndarray) -> Totals:
        prompt, chosen, _ = lengths.sum(axis=0, dtype=np.int64)
        in_prompts = (
            prompt - len(lengths) if self.loss.scores_prompt and not self.has_encoder else 0
        )
        counts = (len(lengths), in_prompts + chosen, chosen)
        return Totals(*(np.array(count, np.float32) for count in counts))

    def knobs(self, beta: float) -> dict[str, np.float32]:
        """The loss's numbers, to pass as arrays."""
        return {name: np.float32(n) for name, n in {"beta": beta, **self.loss.options}.items()}

    def trained_part(self, examples: Sequence[Example]) -> Sequence[Example]:
        if self.loss.needs_pairs:
            return examples
        return [example._replace(rejected_ids=example.rejected_ids[:0]) for example in examples]


def lengths_of(examples: Sequence[Example]) -> np.ndarray:
    return np.array([[len(ids) for ids in example] for example in examples])


def join_scores(parts: Sequence[Scores], order: Any = slice(None)) -> Scores:
    """Several microbatches' scores as one, with its pairs picked by `order`."""

    def join(*values: np.ndarray) -> np.ndarray:
        if values[0].ndim:
            return np.concatenate(values)[order]
        return np.array(np.sum(values, dtype=np.float64))

    return jax.tree.map(join, *jax.device_get(parts))
