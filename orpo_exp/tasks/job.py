"""What a task is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orpo_exp.config.settings import Config
from orpo_exp.parallel.programs import Programs
from orpo_exp.reporting.trackers import Trial


@dataclass
class Shared:
    """What a sweep's trials share. A job that runs alone has its own."""

    programs: Programs = field(default_factory=Programs)
    shown_checks: list[Any] = field(default_factory=list)  # Each data check is printed once.


@dataclass(frozen=True)
class Job:
    config: Config
    resume_hint: Callable[[Path], str] = "the same call, with run_dir={}".format
    trial: Trial | None = None
    data: Any = None  # Rows from Python, which stand in for `data.path`.
    eval_data: Any = None
    shared: Shared = field(default_factory=Shared)
