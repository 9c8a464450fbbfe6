"""Model families, by the `model_type` of their `config.json`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orpo_exp.models.spec import ModelSpec, Weight


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # The transformers class of the export.
    translate: Callable[[dict[str, Any]], ModelSpec]  # From `config.json`.
    weights: Callable[[ModelSpec], list[Weight]]  # One table for loading, exporting and LoRA.
    prefix: str = "model."  # What checkpoints of the bare model leave off their names.
    # For a config that can't be trusted to say whether the head is tied. It takes the config and
    # whether the checkpoint has a head of its own, and gives the corrected config.
    resolve_head: Callable[[dict[str, Any], bool], dict[str, Any]] | None = None
