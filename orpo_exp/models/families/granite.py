"""Granite: Llama with four constant factors. Granite-MoE has experts in place of each MLP."""

from dataclasses import replace
from typing import Any

from orpo_exp.models.experts import expert_weights
from orpo_exp.models.families import llama, mixtral
from orpo_exp.models.family import Family
from orpo_exp.models.spec import (
    ModelSpec,
    Weight,
)

_MIXTURE = f"{llama.LAYER}.block_sparse_moe"
_IN_FILES = (
    ("experts.gate_up_proj", "input_linear.weight"),
    ("experts.down_proj", "output_linear.weight"),
    ("router.weight", "router.layer.weight"),
)


def weights(spec: ModelSpec) -> list[Weight]:
    return [*llama.weights(spec), *expert_weights(f"{_MIXTURE}.router", f"{_MIXTURE}.experts")]


def translate(config: dict[str, Any]) -> ModelSpec:
    return replace(
        llama.translate(config),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        query_scale=config.get("attention_multiplier", 1.0),
        residual_scale=config.get("residual_multiplier", 1.0),
        output_scale=1 / config.get("logits_scaling", 1.0),
    )


FAMILY = Family(architecture="GraniteForCausalLM", translate=translate, weights=weights)
WITH_EXPERTS = Family(
    architecture="GraniteMoeForCausalLM",
    translate=lambda config: mixtral.with_experts(translate(config), config),
    weights=weights,
    spellings=(_IN_FILES,),
)
