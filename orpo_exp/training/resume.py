"""Decides whether a job may continue the run in its folder, and from which checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from orpo_exp import registry
from orpo_exp.config.settings import Config, flatten
from orpo_exp.console import say, warn
from orpo_exp.errors import OrpoError
from orpo_exp.storage.paths import digest_files
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.training.checkpoint import Checkpoints, Damaged
from orpo_exp.training.layout import Layout
from orpo_exp.training.state import TrainState, fill_state
from orpo_exp.types import Weights

_SETTINGS = (
    "model.dtype",
    "model.lora.",
    "model.add_tokens",
    "loss.",
    "optim.",
    "train.batch_size",
    "train.seed",
    "data.shuffle",
    "data.max_length",
    "data.columns.",
    "data.winner_values",
    "data.label_seed",
    "data.weights",
    "data.max_rows",
    "data.test_fraction",
    "data.template_args.",
)
CONTENTS = {
    "model.path": "the starting weights (model.path, model.revision)",
    "data.path": "the content of data.path (or data.config, data.split, data.revision)",
    "data.eval_path": "the content of data.eval_path (or data.eval_split)",
    "data.chat_template": "data.chat_template",
    "tokens": "the tokens that the data gives (the tokenizer of model.path, data.encoding)",
}
# What a key was in a run that is older than the key. Any other was null.
_BEFORE_THE_KEY = {"optim.name": "adamw", "model.add_tokens": False, "data.weights": []}
_BEFORE_THE_KEY |= {"data.test_fraction": 0.0}
TOKENISATION = 2


def identify(config: Config, contents: dict[str, str | None]) -> dict[str, Any]:
    """Everything that decides the result, by the key that sets it. Files count by `contents`."""
    flat = flatten(config.as_dict())
    identity = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in flat.items()
        if key.startswith(_SETTINGS)
    }
    fraction = config.data.eval_fraction if contents["data.eval_path"] is None else None
    return identity | contents | {"data.eval_fraction": fraction}


def code_fingerprints(config: Config) -> dict[str, str]:
    """Of the files that hold a user's own loss and optimiser."""
    names = {"loss.name": config.loss.name, "optim.name": config.optim.name}
    return {
        key: digest_files([Path(file)])
        for key, name in names.items()
        if not registry.is_built_in(key, name)
        if (file := registry.source_file(registry.resolve(key, name)))
    }


def check_resumable(
    folder: RunFolder, config: Config, identity: dict[str, Any], steps: int
) -> None:
    stored = dict.fromkeys(identity) | _BEFORE_THE_KEY | folder.summary.identity
    planned = folder.summary.total_steps
    changed = [key for key in stored if identity.get(key) != stored[key]]
    if changed == ["tokens"] and folder.summary.tokenisation < TOKENISATION:
        raise OrpoError(
            f"The run in {folder.path} can't go on, because its data now gives other tokens. The "
            "release that began it could train on a prompt that inference doesn't send, lose "
            "reasoning or tools, or misread columns. (A changed tokenizer would do this too.) "
            "task=export and task=report still work. Train again in a new run_dir."
        )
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
    for key, fingerprint in code_fingerprints(config).items():
        if folder.summary.code.get(key, fingerprint) != fingerprint:  # It may be only a comment.
            warn(f"the file that {key} names has changed since this run began.")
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
    like, steps = layout.abstract_state(), checkpoints.steps()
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
        return fill_state(like, (params, frozen), config.optim, layout.programs, step, opt_state)
    if steps:
        raise OrpoError(
            f"No checkpoint in {checkpoints.folder} can be read. Restore one from a copy, or "
            "remove that folder to train from the beginning."
        )
    if start is None:
        say("The run has no checkpoint yet, so it starts from the beginning.")
    return fill_state(like, start or load(), config.optim, layout.programs)
