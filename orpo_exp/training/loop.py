"""The training loop. All else that happens between steps is a hook."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from orpo_exp.errors import Interrupted
from orpo_exp.parallel import stopping
from orpo_exp.storage.summary import EarlyStop
from orpo_exp.training.state import TrainState

Running = Callable[[], dict[str, Any]]  # Waits for a step, and gives its metrics.


class Hook:
    """Hooks are called in the order of their list, on every host."""

    def on_start(self, loop: "Loop") -> None:
        """Before this job's first step. In a resumed run, `loop.step` is above 0."""

    def needs_state(self, step: int) -> bool:
        """Whether it may read the state after `step`, or end the run there. If no hook does, the
        next step is queued first, and `loop.state` is that step's."""
        return False

    def before_step(self, loop: "Loop") -> None: ...

    def on_metrics(self, loop: "Loop", split: str, metrics: dict[str, Any]) -> None:
        """A step's or an evaluation's metrics. Later hooks see what this one adds."""

    def after_step(self, loop: "Loop") -> None: ...

    def on_exit(self, loop: "Loop") -> None:
        """The run is finished or has to stop, and its state is whole."""


def recurs(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@dataclass
class Loop:
    start_step: Callable[[TrainState, int], tuple[TrainState, Running]]
    state: TrainState
    total_steps: int
    hooks: Sequence[Hook]
    early_stop: EarlyStop | None = None
    runs_ahead: bool = False  # Whether to queue a step while the one before it runs.
    pause_at: float = math.inf  # The step after which this job ends, though the run is not over.
    error: Exception | None = None  # A hook sets it to end the run once the state is saved.
    resources: ExitStack = field(default_factory=ExitStack)  # Closed however the loop ends.

    def __post_init__(self) -> None:
        self.step = self.first_step = int(self.state.step)  # The steps done.
        self._queue: list[Running] = []

    def run(self) -> TrainState:
        with stopping.deferred(), self.resources:
            try:
                self._call("on_start")
                is_asked_to_stop = False
                while not (self.is_finished or self.error or self.step >= self.pause_at):
                    self._call("before_step")
                    self._take_step(self.runs_ahead and not is_asked_to_stop)
                    is_asked_to_stop = is_asked_to_stop or stopping.is_asked()
                    if is_asked_to_stop and not self._queue:
                        raise stopping.StopRequested
                    self._call("after_step")
            except stopping.StopRequested:
                self._call("on_exit")
                raise Interrupted(f"Stopped after step {self.step}.") from None
            self._call("on_exit")
        if self.error:
            raise self.error
        return self.state

    def _take_step(self, may_run_ahead: bool) -> None:
        step = self.step + 1
        is_last = step in (self.total_steps, self.pause_at)
        waits = is_last or any(hook.needs_state(step) for hook in self.hooks)
        while len(self._queue) < 1 + (may_run_ahead and not waits):
            self.state, running = self.start_step(self.state, step + len(self._queue))
            self._queue.append(running)
        metrics, self.step = self._queue.pop(0)(), step
        self.report("train", metrics)

    @property
    def is_finished(self) -> bool:
        return self.step >= self.total_steps or self.early_stop is not None

    def is_due(self, every: int) -> bool:
        """What recurs is always due at the last step. An `every` of 0 means only then."""
        return self.is_finished or recurs(self.step, every)

    def finish_here(self, reason: str) -> None:
        if not self.is_finished:
            self.early_stop = EarlyStop(step=self.step, reason=reason)

    def report(self, split: str, metrics: dict[str, Any]) -> None:
        self._call("on_metrics", split, metrics)

    def _call(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            getattr(hook, event)(self, *arguments)
