"""Qwen2 and Qwen2.5: Llama's layout, with biased queries, keys and values."""

from dataclasses import replace
from typing import Any

from orpo_exp.models.families import llama
from orpo_exp.models.family import Family
from orpo_exp.models.spec import ModelSpec, only

_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096}


def translate(config: dict[str, Any]) -> ModelSpec:
    return replace(any_qwen(config), query_key_value_bias=True, attention_out_bias=False)


def any_qwen(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config
    only(config, mlp_bias=False, use_mrope=False, dual_chunk_attention_config={})
    if not config.get("use_sliding_window"):
        config["sliding_window"] = None
    spec, first = llama.translate(config), config.get("max_window_layers", 28)
    return replace(spec, windows=llama.windows(config, [n >= first for n in range(spec.layers)]))


FAMILY = Family(architecture="Qwen2ForCausalLM", translate=translate, weights=llama.weights)
