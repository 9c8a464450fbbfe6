"""`sweep.json`: a sweep's trials, each known by its whole settings."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orpo_exp.cli.overrides import spell
from orpo_exp.cli.sweep.space import Point
from orpo_exp.config.settings import flatten
from orpo_exp.errors import OrpoError
from orpo_exp.storage.ownership import Written
from orpo_exp.storage.run_folder import SWEEP_FILE, open_trial, read_versioned
from orpo_exp.storage.summary import FORMAT_VERSION

Settings = dict[str, Any]  # By dotted keys.
Trial = dict[str, Any]  # Its `name`, `settings`, `command`, and the `swept` values that label it.

# Other keys, such as the mesh or the number of steps, may change when a trial is resumed.
_DECIDING = ("task", "model.", "data.", "loss.", "optim.", "train.batch_size", "train.seed")
_PATHS = ("model.path", "model.base_path", "data.path", "data.eval_path", "data.chat_template")


def open_record(path: Path) -> dict[str, Any]:
    if (path / "summary.json").exists():
        raise OrpoError(f"run_dir {path} holds a single job, not a sweep. Choose another run_dir.")
    found = read_versioned(path / SWEEP_FILE)
    Written(path, "sweep" if found else None).refuse_others("sweep")
    for trial in found.get("trials", ()):
        if "settings" not in trial and (path / trial["name"] / "config.yaml").exists():
            trial["ran_with"] = flatten(open_trial(path / trial["name"]).read_config())
    new = {"format_version": FORMAT_VERSION, "group": f"{path.name}-{secrets.token_hex(2)}"}
    return found or new | {"trials": []}


def point_of(trial: Trial) -> Point:
    return trial["point" if "point" in trial else "swept"]


def is_same(trial: Trial, point: Point, settings: Settings) -> bool:
    if (known := trial.get("settings")) is None:  # Commit 4127cf9 recorded only the swept values.
        if "ran_with" not in trial:
            return trial["swept"] == point
        # A run's config has the defaults filled in, and lacks newer keys.
        ran = trial["ran_with"]
        known = {k: value if value is None else ran.get(k, value) for k, value in settings.items()}
    swept = [key.lstrip("+") for key in (*point, *point_of(trial))]
    return not _differences(known, settings, swept)


def _differences(known: Settings, settings: Settings, swept: Iterable[str] = ()) -> list[str]:
    def differs(key: str) -> bool:
        before, now = known.get(key), settings.get(key)
        return before != now and not (
            key in _PATHS and key not in swept and _has_moved(before, now)
        )

    groups = tuple(f"{key}." for key in swept)
    keys = (key for key in known | settings if key.startswith(_DECIDING + groups) or key in swept)
    return [key for key in keys if differs(key)]


def _has_moved(before: Any, now: Any) -> bool:
    """Then the trial's own resume checks that the contents are the same."""
    is_same_name = os.path.basename(str(before)) == os.path.basename(str(now))
    return is_same_name and os.path.exists(str(now)) and not os.path.exists(str(before))


def add_trial(trials: list[Trial], point: Point, settings: Settings, earlier: int) -> Trial:
    """Its label also has what sets it apart from the first `earlier`, which other commands ran."""
    swept, typed = dict(point), tuple(key.lstrip("+") for key in point)
    for other in trials[:earlier]:
        known = other.get("settings") or other.get("ran_with", {})
        for key in _differences(known, settings):
            if key in known and settings.get(key) is not None and not key.startswith(typed):
                swept[key] = spell(settings[key])
    trials.append(
        {"name": f"trial_{len(trials)}", "swept": swept, "point": point, "settings": settings}
    )
    return trials[-1]
