"""Mixtral: Mistral, with experts in place of each MLP."""

from dataclasses import replace
from typing import Any

from orpo_exp.models.experts import Experts, expert_weights
from orpo_exp.models.families import llama, mistral
from orpo_exp.models.family import Family
from orpo_exp.models.spec import (
    ExpertSpec,
    ModelSpec,
    Weight,
)

_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}


def weights(spec: ModelSpec) -> list[Weight]:
    mixture = f"{llama.LAYER}.mlp"
    return [*llama.weights(spec), *expert_weights(f"{mixture}.gate", f"{mixture}.experts")]


def with_experts(spec: ModelSpec, config: dict[str, Any]) -> ModelSpec:
    count, active = config.get("num_local_experts", 8), config.get("num_experts_per_tok", 2)
    experts = ExpertSpec(count, active, spec.mlp_width)
    return replace(spec, feed_forward=Experts, experts=experts, mlp_width=0)


FAMILY = Family(
    architecture="MixtralForCausalLM",
    translate=lambda config: with_experts(mistral.translate(_DEFAULTS | config), config),
    weights=weights,
    spellings=(((".mlp.", ".block_sparse_moe."),),),
    expert_names=("w1", "w3", "w2"),
)
