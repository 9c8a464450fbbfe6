"""Preference-tuning of language models with ORPO, in JAX.

The names in `__all__` are the whole public Python API. Each loads on first use, so the step's
functions need neither Hydra, wandb nor datasets.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orpo_exp.api import compare as compare
    from orpo_exp.api import evaluate as evaluate
    from orpo_exp.api import generate as generate
    from orpo_exp.api import sweep as sweep
    from orpo_exp.api import train as train
    from orpo_exp.data.schemas import register_schema as register_schema
    from orpo_exp.errors import Interrupted as Interrupted
    from orpo_exp.errors import OrpoError as OrpoError
    from orpo_exp.errors import SkipRow as SkipRow
    from orpo_exp.errors import StopTraining as StopTraining
    from orpo_exp.losses import LossConfig as LossConfig
    from orpo_exp.losses.orpo import odds_ratio_loss as odds_ratio_loss
    from orpo_exp.models.families import get_family as get_family
    from orpo_exp.models.families import register_family as register_family
    from orpo_exp.models.family import Family as Family
    from orpo_exp.models.layers import Linear as Linear
    from orpo_exp.models.spec import module_weights as module_weights
    from orpo_exp.reporting.results import Results as Results
    from orpo_exp.reporting.results import TrainResult as TrainResult
    from orpo_exp.reporting.results import load_run as load_run
    from orpo_exp.training.packed.collate import PackingCollator as PackingCollator
    from orpo_exp.training.padded.collate import (
        DPODataCollatorWithPadding as DPODataCollatorWithPadding,
    )
    from orpo_exp.training.padded.forward import concatenated_forward as concatenated_forward
    from orpo_exp.training.padded.forward import concatenated_inputs as concatenated_inputs
    from orpo_exp.training.padded.forward import get_batch_logps as get_batch_logps
    from orpo_exp.training.state import load_state as load_state
    from orpo_exp.training.step import orpo_step as orpo_step

_HOMES = {
    "DPODataCollatorWithPadding": "training.padded.collate",
    "Family": "models.family",
    "Interrupted": "errors",
    "Linear": "models.layers",
    "LossConfig": "losses",
    "OrpoError": "errors",
    "PackingCollator": "training.packed.collate",
    "Results": "reporting.results",
    "SkipRow": "errors",
    "StopTraining": "errors",
    "TrainResult": "reporting.results",
    "compare": "api",
    "concatenated_forward": "training.padded.forward",
    "concatenated_inputs": "training.padded.forward",
    "evaluate": "api",
    "generate": "api",
    "get_batch_logps": "training.padded.forward",
    "get_family": "models.families",
    "load_run": "reporting.results",
    "load_state": "training.state",
    "module_weights": "models.spec",
    "odds_ratio_loss": "losses.orpo",
    "orpo_step": "training.step",
    "register_family": "models.families",
    "register_schema": "data.schemas",
    "sweep": "api",
    "train": "api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orpo_exp' has no attribute '{name}'")
    return getattr(import_module(f"orpo_exp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
