"""Phi-3, and Phi-4, which shares its layout: Llama's, with fused projections."""

from dataclasses import replace
from typing import Any

from orpo_exp.models.families import llama
from orpo_exp.models.family import Family
from orpo_exp.models.spec import QUERY_KEY_VALUE, ModelSpec, Weight, module_weights, only

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
}


def weights(spec: ModelSpec) -> list[Weight]:
    return llama.weights_but(
        spec,
        *module_weights(f"{llama.LAYER}.self_attn.qkv_proj", *QUERY_KEY_VALUE),
        *module_weights(f"{llama.LAYER}.mlp.gate_up_proj", "blocks.mlp.gate", "blocks.mlp.up"),
    )


def translate(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config
    only(config, attention_bias=False, mlp_bias=False, lm_head_bias=False)
    spec = llama.translate(config, may_rotate_part=True)
    return replace(spec, windows=(config.get("sliding_window"),) * spec.layers)


FAMILY = Family(architecture="Phi3ForCausalLM", translate=translate, weights=weights)
