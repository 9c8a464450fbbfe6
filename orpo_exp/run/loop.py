"""The training loop."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from orpo_exp.batch import Params
from orpo_exp.checkpoint import Checkpoints
from orpo_exp.config import Config
from orpo_exp.console import progress_bar, say
from orpo_exp.data.stream import Stream, Subset
from orpo_exp.errors import Interrupted, OrpoError
from orpo_exp.layouts import Layout
from orpo_exp.optim import learning_rate
from orpo_exp.run.evaluate import describe, evaluate
from orpo_exp.run.export import best_step
from orpo_exp.run.folder import RunFolder
from orpo_exp.state import TrainState
from orpo_exp.trackers import Tracker

_STEPS_AHEAD = 100  # The shapes of this many steps are compiled during the first.


class Diverged(OrpoError):
    pass


@dataclass
class Loop:
    config: Config
    folder: RunFolder
    layout: Layout
    stream: Stream
    held_out: Subset
    total_steps: int
    checkpoints: Checkpoints
    tracker: Tracker

    def run(self, state: TrainState) -> TrainState:
        config, done = self.config, int(state.step)
        if done == 0 and 0 not in self.folder.evaluations():
            self._evaluate(state)
        bar = progress_bar("Training", "step", initial=done, total=self.total_steps)
        with bar, _stop_requests() as stop:
            for step in range(done + 1, self.total_steps + 1):
                began = time.perf_counter()
                if step == done + 1:
                    ahead = range(step, min(step + _STEPS_AHEAD, self.total_steps + 1))
                    self.layout.prepare(state, map(self.stream.batch, ahead))
                examples = self.stream.batch(step)
                rate = learning_rate(config.optim, step - 1, self.total_steps)
                state, metrics = self.layout.train_step(state, examples, config.loss.beta, rate)
                seconds = time.perf_counter() - began
                metrics |= {"seconds": seconds, "pairs_per_second": len(examples) / seconds}
                self._log("train", step, metrics)
                bar.set_postfix_str(describe(metrics), refresh=False)
                bar.update()

                # The evaluation comes first, so that a checkpoint's lines are all in the log.
                if self._is_due(step, config.train.eval_every):
                    self._evaluate(state)
                stopping = stop.is_set() and step < self.total_steps
                if stopping or self._needs_checkpoint(step):
                    self._save(state)
                if stopping:
                    raise Interrupted(f"Stopped after step {step}.")
        return state

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.total_steps or (every > 0 and step % every == 0)

    def _needs_checkpoint(self, step: int) -> bool:
        wanted = self.config.export.step
        if wanted == "best" and self._is_due(step, self.config.train.eval_every):
            evaluations = self.folder.evaluations()
            wanted = best_step([at for at in evaluations if at > 0], evaluations) or wanted
        return step == wanted or self._is_due(step, self.config.train.checkpoint_every)

    def _evaluate(self, state: TrainState) -> None:
        if len(self.held_out):
            step = int(state.step)
            metrics, _ = evaluate(self.layout, state.params, self.held_out, self.config.loss.beta)
            self._log("eval", step, metrics)
            self.folder.update_summary(eval={"step": step, **metrics})
            say(f"Step {step}, held out: {describe(metrics)}")

    def _log(self, split: str, step: int, metrics: dict[str, float]) -> None:
        self.folder.log(split, step, metrics)
        self.tracker.log(split, step, metrics)
        for name in ("loss", "grad_norm"):
            if not math.isfinite(metrics.get(name, 0)):
                raise self._diverged(step, f"{split} {name} is {metrics[name]}")

    def _save(self, state: TrainState) -> None:
        # A step reports the loss before its update, so the update may still have overflowed.
        if not _all_finite(state.params):
            raise self._diverged(int(state.step), "the weights are not finite")
        self.checkpoints.save(state)
        self.folder.update_summary(step=int(state.step))

    def _diverged(self, step: int, cause: str) -> Diverged:
        steps = self.checkpoints.steps()
        kept = f"The checkpoint of step {steps[-1]} is kept." if steps else "It has no checkpoint."
        return Diverged(
            f"The run diverged at step {step}: {cause}. {kept} "
            "Try a lower optim.lr or loss.beta, in a new run_dir."
        )


@jax.jit
def _all_finite(params: Params) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]).all()


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """A first Ctrl-C or SIGTERM lets the step finish and be saved. A second stops at once."""
    requested = threading.Event()

    def request(*_: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()
        os.write(2, b"\nStopping once this step is saved. Interrupt again to stop at once.\n")

    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    before = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
