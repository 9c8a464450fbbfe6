"""Step n of a run: its pairs, its learning rate, and how fast it went."""

import time
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from orpo_exp.config.settings import Config
from orpo_exp.console import say
from orpo_exp.data.stream import Stream
from orpo_exp.parallel import hosts
from orpo_exp.training.layout import Layout
from orpo_exp.training.loop import Running
from orpo_exp.training.schedules import learning_rate
from orpo_exp.training.state import TrainState
from orpo_exp.training.throughput import accelerator_rates
from orpo_exp.types import lengths_of

_STEPS_AHEAD = 100  # The shapes of this many steps are compiled during the first.


def runs_ahead(layout: Layout) -> bool:
    """On a CPU the host is the device, and would only report each step later."""
    return layout.device.platform != "cpu"


@dataclass
class Stepper:
    config: Config
    layout: Layout
    stream: Stream
    total_steps: int
    reference: np.ndarray | None  # [the corpus's examples, 2]
    is_prepared: bool = False
    last_ended: float = 0.0

    def start(self, state: TrainState, step: int) -> tuple[TrainState, Running]:
        """Consumes `state`, and gives the devices the step without waiting for them."""
        began, examples = time.perf_counter(), self.stream.batch(step)
        if not self.is_prepared:
            self._prepare(step)
        rate = None
        if state.optimizer.rate_parameter:
            rate = learning_rate(self.config.optim, step - 1, self.total_steps)
        reference = None if self.reference is None else self.reference[self.stream.places(step)]
        beta = self.config.loss.beta
        state, found = self.layout.train_step(state, examples, reference, beta, rate)

        def finish() -> dict[str, Any]:
            metrics = {name: float(value) for name, value in jax.device_get(found).items()}
            # A step that was queued began when the one before it ended.
            started, self.last_ended = max(began, self.last_ended), time.perf_counter()
            seconds = self.last_ended - started
            metrics |= {"seconds": seconds, "pairs_per_second": len(examples) / seconds}
            return metrics | accelerator_rates(self.layout, lengths_of(examples), seconds)

        return state, finish

    def _prepare(self, step: int) -> None:
        if not self.layout.is_compiled:
            say("The first step is slow, because it is compiling the model.")
        ahead = range(step, min(step + _STEPS_AHEAD, self.total_steps + 1))
        self.layout.prepare(map(self.stream.batch, ahead))
        hosts.barrier("compiled")  # Devices give up on a host that is still compiling.
        self.is_prepared = True
