"""Runs one trial of a sweep, in whichever process the launcher chose."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from orpo_exp.composition.arguments import Arguments
from orpo_exp.composition.compose import to_config
from orpo_exp.composition.outcome import Outcome, reporting_errors
from orpo_exp.composition.overrides import typed_run_dir
from orpo_exp.console import say
from orpo_exp.errors import EXIT_INTERRUPTED, OrpoError
from orpo_exp.jobs.dispatch import run_job
from orpo_exp.jobs.job import Job, Shared
from orpo_exp.parallel import stopping
from orpo_exp.parallel.allocator import release_memory
from orpo_exp.reporting.trackers import Trial
from orpo_exp.storage.memo import MEMO_FOLDER, Memo
from orpo_exp.storage.paths import as_path


@dataclass
class TrialRunner:
    """A sweep's task function. It owns what the trials share, such as their compiled programs."""

    arguments: Arguments | None  # None for a sweep that Python started.
    data: Any = None  # As in `Job`.
    eval_data: Any = None
    shared: Shared = field(default_factory=Shared)

    def resume_hint(self, is_trial: bool, run_dir: Path) -> str:
        folder = run_dir.parent if is_trial else run_dir
        if self.arguments is None:
            return f"the same call, with run_dir={folder}"
        return f"{self.arguments.again()} {typed_run_dir(folder)}"

    def __call__(self, composed: DictConfig) -> Outcome:
        """Errors stop here, so that a failed trial frees its model and the sweep goes on."""
        if "trial" not in HydraConfig.get().sweeper:
            raise OrpoError(
                "Other sweepers can't name or resume trials. Leave hydra/sweeper as it is."
            )
        about, folder = dict(HydraConfig.get().sweeper.trial), as_path(composed.run_dir)
        orders: dict[str, Any] = {"memo": Memo(folder.parent / MEMO_FOLDER)}
        orders |= {
            "rung": about.pop("rung", "") or None,
            "is_tested": bool(about.pop("is_tested", "")),
        }
        trial = Trial(**about)
        if stopping.is_asked():
            return Outcome(EXIT_INTERRUPTED)
        say(f"\n== {folder.name} ({trial.place}): {trial.label}")
        rest = (partial(self.resume_hint, True), trial, self.data, self.eval_data, self.shared)
        outcome = reporting_errors(
            lambda: run_job(Job(to_config(composed, HydraConfig.get()), *rest, **orders))
        )
        if outcome.exit_status == EXIT_INTERRUPTED:
            stopping.requested.set()
            stopping.pass_on()
        release_memory()
        return outcome
