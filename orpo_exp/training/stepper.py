"""Step n of a run: its pairs, its learning rate, and how fast it went."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from orpo_exp.config.settings import Config
from orpo_exp.console import say
from orpo_exp.data.stream import Stream
from orpo_exp.parallel import hosts
from orpo_exp.training.layout import Layout
from orpo_exp.training.schedules import learning_rate
from orpo_exp.training.state import TrainState
from orpo_exp.training.throughput import accelerator_rates
from orpo_exp.types import lengths_of

_STEPS_AHEAD = 100  # The shapes of this many steps are compiled during the first.


@dataclass
class Stepper:
    config: Config
    layout: Layout
    stream: Stream
    total_steps: int
    reference: np.ndarray | None  # [the corpus's examples, 2]
    is_prepared: bool = False

    def __call__(self, state: TrainState, step: int) -> tuple[TrainState, dict[str, Any]]:
        """Consumes `state`."""
        began, examples = time.perf_counter(), self.stream.batch(step)
        if not self.is_prepared:
            self._prepare(step)
        rate = None
        if state.optimizer.rate_parameter:
            rate = learning_rate(self.config.optim, step - 1, self.total_steps)
        reference = None if self.reference is None else self.reference[self.stream.places(step)]
        beta = self.config.loss.beta
        state, metrics = self.layout.train_step(state, examples, reference, beta, rate)
        seconds = time.perf_counter() - began
        metrics |= {"seconds": seconds, "pairs_per_second": len(examples) / seconds}
        return state, metrics | accelerator_rates(self.layout, lengths_of(examples), seconds)

    def _prepare(self, step: int) -> None:
        if not self.layout.is_compiled:
            say("The first step is slow, because it is compiling the model.")
        ahead = range(step, min(step + _STEPS_AHEAD, self.total_steps + 1))
        self.layout.prepare(map(self.stream.batch, ahead))
        hosts.barrier("compiled")  # Devices give up on a host that is still compiling.
        self.is_prepared = True
