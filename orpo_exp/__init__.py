"""Preference-tuning of language models with ORPO, in JAX.

The names in `__all__` are the whole public Python API. Each loads on first use, so the step's
functions need neither Hydra, wandb nor datasets.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orpo_exp.api import TrainResult, train
    from orpo_exp.data.pad import DPODataCollatorWithPadding
    from orpo_exp.errors import Interrupted, OrpoError
    from orpo_exp.losses import LossConfig
    from orpo_exp.losses.orpo import odds_ratio_loss
    from orpo_exp.padded import concatenated_forward, concatenated_inputs, get_batch_logps
    from orpo_exp.state import load_state
    from orpo_exp.step import orpo_step

_HOMES = {
    "DPODataCollatorWithPadding": "data.pad",
    "Interrupted": "errors",
    "LossConfig": "losses",
    "OrpoError": "errors",
    "TrainResult": "api",
    "concatenated_forward": "padded",
    "concatenated_inputs": "padded",
    "get_batch_logps": "padded",
    "load_state": "state",
    "odds_ratio_loss": "losses.orpo",
    "orpo_step": "step",
    "train": "api",
}
__all__ = [
    "DPODataCollatorWithPadding",
    "Interrupted",
    "LossConfig",
    "OrpoError",
    "TrainResult",
    "concatenated_forward",
    "concatenated_inputs",
    "get_batch_logps",
    "load_state",
    "odds_ratio_loss",
    "orpo_step",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orpo_exp' has no attribute '{name}'")
    return getattr(import_module(f"orpo_exp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
