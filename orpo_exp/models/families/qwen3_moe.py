"""Qwen3-MoE: Qwen3, with experts in place of some or all of the MLPs."""

from dataclasses import replace
from typing import Any

from orpo_exp.models.experts import Experts
from orpo_exp.models.families import llama, mixtral, qwen3
from orpo_exp.models.family import Family
from orpo_exp.models.spec import (
    ExpertSpec,
    ModelSpec,
    Weight,
    layered,
)

EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")


def weights(spec: ModelSpec) -> list[Weight]:
    return [*mixtral.weights(spec), *llama.QUERY_KEY_NORMS]


def translate(config: dict[str, Any]) -> ModelSpec:
    config = {"head_dim": None, "num_key_value_heads": 4} | config | {"max_window_layers": 0}
    dense, step = qwen3.translate(config), config.get("decoder_sparse_step", 1)
    experts = ExpertSpec(
        config.get("num_local_experts", config.get("num_experts", 128)),
        config.get("num_experts_per_tok", 8),
        config.get("moe_intermediate_size", 768),
        renormalize=config.get("norm_topk_prob", False),
    )
    sparse = replace(dense, feed_forward=Experts, experts=experts, mlp_width=0)
    kept = config.get("mlp_only_layers") or ()
    return layered([dense if n in kept or (n + 1) % step else sparse for n in range(dense.layers)])


FAMILY = Family(
    architecture="Qwen3MoeForCausalLM",
    translate=translate,
    weights=weights,
    expert_names=EXPERT_NAMES,
)
