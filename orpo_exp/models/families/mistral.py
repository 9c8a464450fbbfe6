"""Mistral: Llama's layout, with a sliding window."""

from dataclasses import replace
from typing import Any

from orpo_exp.models.families import llama
from orpo_exp.models.family import Family
from orpo_exp.models.spec import ModelSpec, only

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}


def translate(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config
    only(config, attention_bias=False, mlp_bias=False)
    spec = llama.translate(config)
    return replace(spec, windows=llama.windows(config, [True] * spec.layers))


FAMILY = Family(architecture="MistralForCausalLM", translate=translate, weights=llama.weights)
