"""Decides whether a job may continue the run in its folder."""

from typing import Any

from flax.traverse_util import flatten_dict

from orpo_exp.config import Config
from orpo_exp.console import warn
from orpo_exp.data.stream import Subset
from orpo_exp.errors import OrpoError
from orpo_exp.paths import digest_values
from orpo_exp.run.folder import RunFolder
from orpo_exp.run.inputs import Inputs

_SETTINGS = (
    "model.dtype",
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
_CONTENTS = {
    "model.path": "the starting weights (model.path, model.revision)",
    "data.path": "the content of data.path (or data.config, data.split, data.revision)",
    "data.eval_path": "the content of data.eval_path (or data.eval_split)",
    "data.chat_template": "data.chat_template",
    "tokens": "the tokens that the data gives (the tokenizer of model.path, data.encoding)",
}


def identify(config: Config, inputs: Inputs) -> dict[str, Any]:
    """Everything that decides the result, by the key that sets it. Files count by content."""
    flat = flatten_dict(config.as_dict(), sep=".")
    identity = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in flat.items()
        if key.startswith(_SETTINGS)
    }
    eval_corpus, chat = inputs.eval_corpus, inputs.chat
    return identity | {
        "model.path": inputs.model.fingerprint,
        "data.path": inputs.corpus.fingerprint,
        "data.eval_path": None if eval_corpus is None else eval_corpus.fingerprint,
        "data.eval_fraction": config.data.eval_fraction if eval_corpus is None else None,
        "data.chat_template": digest_values([chat.choice == "none", chat.template]),
        "tokens": digest_values(map(_token_hashes, (inputs.train, inputs.held_out))),
    }


def _token_hashes(subset: Subset) -> list[int]:
    return subset.index["example_hash"].tolist()


def check_resumable(
    folder: RunFolder, config: Config, identity: dict[str, Any], steps: int
) -> None:
    stored, planned = folder.summary["identity"], folder.summary["total_steps"]
    # Going by the stored keys lets a later release add keys without orphaning this run.
    changed = [key for key in stored if identity.get(key) != stored[key]]
    differences = [
        _CONTENTS.get(key) or f"{key} (it was {stored[key]}, and is now {identity.get(key)})"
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
