"""Mistral: Llama's layout, with a sliding window."""

from dataclasses import replace
from typing import Any

from orpo_exp.models.families import llama
from orpo_exp.models.spec import DecoderSpec

ARCHITECTURE = "MistralForCausalLM"
PREFIX = llama.PREFIX
WEIGHTS = llama.WEIGHTS

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}


def translate(config: dict[str, Any]) -> DecoderSpec:
    config = _DEFAULTS | config
    spec = llama.translate(config)
    return replace(spec, window=config["sliding_window"], attention_bias=False, mlp_bias=False)
