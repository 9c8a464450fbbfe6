"""The training loop. All else that happens between steps is a hook."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from orpo_exp.errors import Interrupted, UserCodeError
from orpo_exp.parallel import stopping
from orpo_exp.storage.summary import EarlyStop
from orpo_exp.training.state import TrainState


class Hook:
    """Hooks are called in the order of their list, on every host."""

    def on_start(self, loop: "Loop") -> None:
        """Before this job's first step. In a resumed run, `loop.step` is above 0."""

    def before_step(self, loop: "Loop") -> None: ...

    def on_metrics(self, loop: "Loop", split: str, metrics: dict[str, Any]) -> None:
        """A step's or an evaluation's metrics. Later hooks see what this one adds."""

    def after_step(self, loop: "Loop") -> None: ...

    def on_exit(self, loop: "Loop") -> None:
        """The run is finished or has to stop, and its state is whole."""


@dataclass
class Loop:
    train_step: Callable[[TrainState, int], tuple[TrainState, dict[str, Any]]]
    state: TrainState
    total_steps: int
    hooks: Sequence[Hook]
    early_stop: EarlyStop | None = None
    error: UserCodeError | None = None  # A hook sets it to end the run once the state is saved.
    resources: ExitStack = field(default_factory=ExitStack)  # Closed however the loop ends.

    def __post_init__(self) -> None:
        self.step = self.first_step = int(self.state.step)  # The steps done.

    def run(self) -> TrainState:
        with stopping.deferred(), self.resources:
            try:
                self._call("on_start")
                while not (self.is_finished or self.error):
                    self._call("before_step")
                    self.state, metrics = self.train_step(self.state, self.step + 1)
                    self.step += 1
                    self.report("train", metrics)
                    stopping.stop_if_asked()
                    self._call("after_step")
            except stopping.StopRequested:
                self._call("on_exit")
                raise Interrupted(f"Stopped after step {self.step}.") from None
            self._call("on_exit")
        if self.error:
            raise self.error
        return self.state

    @property
    def is_finished(self) -> bool:
        return self.step >= self.total_steps or self.early_stop is not None

    def is_due(self, every: int) -> bool:
        """What recurs is always due at the last step. An `every` of 0 means only then."""
        return self.is_finished or (every > 0 and self.step % every == 0)

    def finish_here(self, reason: str) -> None:
        if not self.is_finished:
            self.early_stop = EarlyStop(step=self.step, reason=reason)

    def report(self, split: str, metrics: dict[str, Any]) -> None:
        self._call("on_metrics", split, metrics)

    def _call(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            getattr(hook, event)(self, *arguments)
