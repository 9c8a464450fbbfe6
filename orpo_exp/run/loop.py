"""The training loop."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass

import jax
import numpy as np

from orpo_exp import hosts, stopping
from orpo_exp.checkpoint import LARGEST_WEIGHT, Checkpoints
from orpo_exp.config import Config
from orpo_exp.console import progress_bar, say
from orpo_exp.data.stream import Stream
from orpo_exp.errors import Diverged, Interrupted
from orpo_exp.folder import RunFolder
from orpo_exp.layouts import Layout
from orpo_exp.layouts.base import lengths_of
from orpo_exp.optim import learning_rate
from orpo_exp.paths import local_folder
from orpo_exp.run.evaluate import describe
from orpo_exp.run.export import best_step
from orpo_exp.run.held_out import HeldOut
from orpo_exp.run.throughput import accelerator_rates
from orpo_exp.state import TrainState
from orpo_exp.trackers import Tracker

_STEPS_AHEAD = 100  # The shapes of this many steps are compiled during the first.
_RUINED = 10  # Times the surprise of a blind guess, and of the run's own start.


@dataclass
class Loop:
    config: Config
    folder: RunFolder
    layout: Layout
    stream: Stream
    total_steps: int
    checkpoints: Checkpoints
    tracker: Tracker
    held_out: HeldOut
    reference: np.ndarray | None  # [the corpus's examples, 2]

    def run(self, state: TrainState) -> TrainState:
        """Consumes `state`. Asked to stop, it saves first."""
        first = step = int(state.step)
        bar = progress_bar("Training", "step", initial=first, total=self.total_steps)
        try:
            with stopping.deferred(), ExitStack() as profiling, bar:
                if step not in self.folder.evaluations():
                    self._evaluate_if_due(state, step)
                bar.unpause()  # The time left shouldn't count that evaluation as a step.
                for step in range(first + 1, self.total_steps + 1):
                    self._profile(profiling, step - first, self.total_steps - first)
                    state, metrics = self._step(state, step, is_first=step == first + 1)
                    self._log("train", step, metrics)
                    bar.set_postfix_str(describe(metrics), refresh=False)
                    bar.update()
                    self.checkpoints.raise_failure()
                    stopping.stop_if_asked()
                    # The evaluation comes first, so that the best checkpoint is known.
                    self._evaluate_if_due(state, step)
                    if self._needs_checkpoint(step):
                        self._save(state, step)
        except stopping.StopRequested:
            if step > first:
                self._save(state, step)
                self.checkpoints.wait()
            raise Interrupted(f"Stopped after step {step}.") from None
        finally:
            self.layout.release()
        return state

    def _step(self, state: TrainState, step: int, is_first: bool) -> tuple[TrainState, dict]:
        began, examples = time.perf_counter(), self.stream.batch(step)
        if is_first:
            ahead = range(step, min(step + _STEPS_AHEAD, self.total_steps + 1))
            self.layout.prepare(map(self.stream.batch, ahead))
            hosts.gather()  # Devices give up on a host that is still compiling.
        rate = learning_rate(self.config.optim, step - 1, self.total_steps)
        reference = None if self.reference is None else self.reference[self.stream.places(step)]
        beta = self.config.loss.beta
        state, metrics = self.layout.train_step(state, examples, reference, beta, rate)
        seconds = time.perf_counter() - began
        metrics |= {"seconds": seconds, "pairs_per_second": len(examples) / seconds}
        return state, metrics | accelerator_rates(self.layout, lengths_of(examples), seconds)

    def _profile(self, profiling: ExitStack, turn: int, turns: int) -> None:
        """The second and third steps of this job: the first one compiles."""
        if self.config.train.profile and turn == min(2, turns):
            target = local_folder(self.folder.path) / "profile"
            say(f"Tracing into {target}. View it with XProf or TensorBoard.")
            profiling.enter_context(jax.profiler.trace(target))
        elif turn == 4:
            profiling.close()

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.total_steps or (every > 0 and step % every == 0)

    def _needs_checkpoint(self, step: int) -> bool:
        wanted, train = self.config.export.step, self.config.train
        if wanted == "best" and self._is_due(step, train.eval_every):
            evaluations = self.folder.evaluations()
            wanted = best_step([at for at in evaluations if at > 0], evaluations) or wanted
        return step == wanted or self._is_due(step, train.checkpoint_every)

    def _evaluate_if_due(self, state: TrainState, step: int) -> None:
        is_due = step == 0 or self._is_due(step, self.config.train.eval_every)
        if is_due and len(self.held_out):
            metrics = self.held_out.evaluate(state)
            self._log("eval", step, metrics)
            self.folder.update_summary(eval={"step": step, **metrics})
            say(f"Step {step}, held out: {describe(metrics)}")
            hosts.gather()  # If process 0 couldn't write, the others hear before they go on.

    def _log(self, split: str, step: int, metrics: dict[str, float]) -> None:
        self.folder.log(split, step, metrics)
        self.tracker.log(split, step, metrics)
        for name in ("loss", "grad_norm"):
            if not math.isfinite(metrics.get(name, 0)):
                raise self._diverged(step, f"{split} {name} is {metrics[name]}, not finite")
        # Normalisation can keep a wrecked model's loss finite, and its accuracy is then luck.
        guess = -math.log(self.layout.architecture.spec.vocab_size)
        start = self.folder.metrics[0]["logps/chosen"] or guess
        if metrics["logps/chosen"] < _RUINED * min(guess, start):
            raise self._diverged(step, f"{split} logps/chosen is {metrics['logps/chosen']:.3g}")

    def _save(self, state: TrainState, step: int) -> None:
        self.layout.release()  # A save needs memory of its own.
        self.folder.secure_metrics()
        hosts.gather()
        # A step reports the loss before its update, so the update may still have overflowed.
        if not self.checkpoints.save(state):
            raise self._diverged(step, f"a weight is not finite, or above {LARGEST_WEIGHT:g}")
        self.folder.update_summary(step=step)
        hosts.gather()

    def _diverged(self, step: int, cause: str) -> Diverged:
        self.checkpoints.wait()
        steps = self.checkpoints.steps()
        kept = f"The checkpoint of step {steps[-1]} is kept." if steps else "It has no checkpoint."
        return Diverged(
            f"The run diverged at step {step}: {cause}. {kept} "
            "Try a lower optim.lr or loss.beta, in a new run_dir."
        )
