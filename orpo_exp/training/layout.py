"""A layout is the host's side of a step: it turns examples into the batch that `orpo_step` takes.

Layouts change memory and speed, never the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from orpo_exp.kernels.quantized import STORED_AS
from orpo_exp.losses import LossConfig
from orpo_exp.losses.groups import Counts
from orpo_exp.models.architecture import Architecture
from orpo_exp.parallel.mesh import device_of, row_count
from orpo_exp.parallel.programs import Programs
from orpo_exp.training.optimizers import Optimizer
from orpo_exp.training.packed.row_plan import Planner, Shape, row_lengths, two_stream_shapes
from orpo_exp.training.packed.score import Scorer
from orpo_exp.training.packed.sharing import Sharing
from orpo_exp.training.state import TrainState, abstract_state
from orpo_exp.training.workload import Workload
from orpo_exp.trees.example import Example
from orpo_exp.types import Metrics


class Call(NamedTuple):
    """One compiled call of a step. Equal ones run the same program."""

    slots: int  # On each device that has rows of its own.
    shape: Any  # The layout's own description.


class Work(NamedTuple):
    """What a step runs."""

    calls: list[Call]
    tokens: int  # The slots that aren't filler, on all devices.


@dataclass
class Layout(ABC):
    architecture: Architecture
    mesh: Mesh
    loss: LossConfig
    limit: int  # The slots of a row, which the devices along `mesh.sequence` share.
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
    def step(
        self, state: TrainState, examples: Sequence[Example], counts: Counts, beta: float, rate: Any
    ) -> tuple[TrainState, Metrics, Work]:
        """Consumes `state`. The devices may still be at work when this returns."""

    @abstractmethod
    def work(self, examples: Sequence[Example]) -> Work:
        """What a step of these examples would run."""

    @abstractmethod
    def largest_call(self) -> Call:
        """The one that needs the most memory."""

    @abstractmethod
    def lower(self, call: Call) -> Any: ...

    @abstractmethod
    def compiled(self, call: Call) -> Any: ...

    def other_programs(self) -> dict[str, Any]:
        """Lowered, by what they do: the largest one that scores, and any that ends a step."""
        return {"evaluation": self.scorer.lower()}

    @cached_property
    def scorer(self) -> Scorer:
        """Scoring is always packed."""
        planner = self.planner(self.workload.scored, steps=(), count=1)
        return Scorer(self.architecture, self.mesh, self.loss, planner, self.programs)

    def planner(self, lengths: np.ndarray, steps: Sequence[Sharing], count: int) -> Planner:
        """With up to `count` shapes that suit `steps`, and room for the longest of `lengths`."""
        if self.workload.is_guess:
            return Planner.for_any_data(self.limit, self.devices, self.has_encoder)
        if self.has_encoder:
            shapes = two_stream_shapes(lengths, self.limit, count)
        else:
            longest = int(lengths.sum(axis=1).max()) - 1
            shapes = list(map(Shape, row_lengths(steps, longest, self.devices, self.limit, count)))
        return Planner(shapes, self.limit, self.devices)

    def token_fill(self, work: Work) -> float:
        return work.tokens / max(1, self.devices * sum(call.slots for call in work.calls))

    @property
    def is_quantised(self) -> bool:
        lora = self.architecture.lora
        return lora is not None and lora.frozen_dtype in STORED_AS

    @property
    def device(self) -> Any:
        return device_of(self.mesh)

    def abstract_state(self) -> TrainState:
        return abstract_state(self.architecture, self.mesh, self.optimizer)
