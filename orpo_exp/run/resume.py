"""Decides whether a job may continue the run in its folder, and from which checkpoint."""

from collections.abc import Callable
from typing import Any

from flax.traverse_util import flatten_dict

from orpo_exp.checkpoint import Checkpoints, Damaged
from orpo_exp.config import Config
from orpo_exp.console import say, warn
from orpo_exp.errors import OrpoError
from orpo_exp.folder import RunFolder
from orpo_exp.layouts import Layout
from orpo_exp.run.inputs import CONTENTS, Inputs
from orpo_exp.state import TrainState, Weights, abstract_state, fill_state

_SETTINGS = (
    "model.dtype",
    "model.lora.",
    "loss.",
    "optim.",
    "train.batch_size",
    "train.seed",
    "data.shuffle",
    "data.max_length",
    "data.columns.",
    "data.winner_values",
    "data.label_seed",
)


def identify(inputs: Inputs) -> dict[str, Any]:
    """Everything that decides the result, by the key that sets it. Files count by content."""
    flat = flatten_dict(inputs.config.as_dict(), sep=".")
    identity = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in flat.items()
        if key.startswith(_SETTINGS)
    }
    fraction = inputs.config.data.eval_fraction if inputs.eval_corpus is None else None
    return identity | inputs.contents() | {"data.eval_fraction": fraction}


def check_resumable(
    folder: RunFolder, config: Config, identity: dict[str, Any], steps: int
) -> None:
    stored, planned = folder.summary["identity"], folder.summary["total_steps"]
    # Going by the stored keys lets a later release add keys without orphaning this run.
    changed = [key for key in stored if identity.get(key) != stored[key]]
    differences = [
        CONTENTS.get(key) or f"{key} (it was {stored[key]}, and is now {identity.get(key)})"
        for key in changed
        if key != "tokens" or len(changed) == 1  # Other changes explain that one.
    ]
    if not differences and steps < planned:
        key = "train.epochs" if config.train.steps is None else "train.steps"
        differences = [f"{key} (it gave {planned} steps, and now gives {steps})"]
    if differences:
        raise OrpoError(
            f"{folder.path} holds a run that this would change: {'; '.join(differences)}. "
            "Undo the change to resume it, or choose a new run_dir."
        )
    if steps > planned and config.optim.follows_horizon:
        warn(
            f"the run grows from {planned} to {steps} steps, and the {config.optim.schedule} "
            "schedule follows the new horizon. It will differ from a run that was always this long."
        )


def resumed_state(
    config: Config,
    layout: Layout,
    checkpoints: Checkpoints,
    start: Weights | None,
    load: Callable[[], Weights],
) -> TrainState:
    """From the newest checkpoint that is whole, or else from `start`, which `load` gives too."""
    like, steps = abstract_state(layout.architecture, layout.mesh), checkpoints.steps()
    for step in reversed(steps):
        try:
            params, opt_state = checkpoints.restore(step, like)
        except Damaged as damage:
            warn(f"{damage}. Falling back on the one before.")
            continue
        for later in steps[steps.index(step) + 1 :]:
            checkpoints.set_aside(later)
        say(f"Resuming after step {step}.")
        frozen = load()[1] if layout.architecture.lora else {}
        return fill_state(like, (params, frozen), config.optim, step, opt_state)
    if steps:
        raise OrpoError(
            f"No checkpoint in {checkpoints.folder} can be read. Restore one from a copy, or "
            "remove that folder to train from the beginning."
        )
    if start is None:
        say("The run has no checkpoint yet, so it starts from the beginning.")
    return fill_state(like, start or load(), config.optim)
