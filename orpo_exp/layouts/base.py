"""What the two layouts have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from orpo_exp.batch import Example, Params, Scores, Totals
from orpo_exp.losses import LossConfig
from orpo_exp.mesh import row_count, sharding
from orpo_exp.models.decoder import Architecture
from orpo_exp.state import TrainState


class Layout(ABC):
    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        loss: LossConfig,
        limit: int,
        lengths: np.ndarray,
    ) -> None:
        """`limit` is the slots that a device holds at once. `lengths` is [examples, 3], and covers
        every example that will come."""
        self.architecture, self.mesh, self.loss = architecture, mesh, loss
        self.limit, self.lengths = limit, lengths
        self.devices = row_count(mesh)

    def prepare(self, state: TrainState, batches: Iterable[Sequence[Example]]) -> None:  # noqa: B027
        """A chance to compile, up front, the shapes that these batches will need."""

    @abstractmethod
    def train_step(
        self, state: TrainState, examples: Sequence[Example], beta: float, rate: float
    ) -> tuple[TrainState, dict[str, float]]:
        """Consumes `state`. The step has finished on the devices when this returns."""

    @abstractmethod
    def score(self, params: Params, examples: Sequence[Example]) -> Scores:
        """NumPy scores, in the order of `examples`."""

    def place_rows(self, arrays: Any) -> Any:
        """Give each device its rows of every [rows, length] array."""
        return jax.tree.map(
            lambda x: jax.device_put(x, sharding(self.mesh, ("rows", None), x.shape)), arrays
        )


def count_totals(lengths: np.ndarray, loss: LossConfig) -> Totals:
    """From [examples, 3] lengths of prompt, chosen and rejected."""
    prompt, chosen, _ = lengths.sum(axis=0, dtype=np.int64)
    in_prompts = prompt - len(lengths) if loss.scores_prompt else 0
    return Totals(*(np.array(n, np.float32) for n in (len(lengths), in_prompts + chosen, chosen)))


def lengths_of(examples: Sequence[Example]) -> np.ndarray:
    return np.array([[len(ids) for ids in example] for example in examples])


def join_scores(parts: Sequence[Scores], order: Any = slice(None)) -> Scores:
    """Several microbatches' scores as one, with its pairs picked by `order`."""
    chosen, rejected, is_pair, nll_sum, correct = zip(*jax.device_get(parts), strict=True)
    return Scores(
        chosen_logps=np.concatenate(chosen)[order],
        rejected_logps=np.concatenate(rejected)[order],
        is_pair=np.concatenate(is_pair)[order],
        nll_sum=np.array(np.sum(nll_sum, dtype=np.float64)),
        correct=np.array(np.sum(correct, dtype=np.float64)),
    )
