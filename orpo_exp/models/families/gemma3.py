"""Gemma 3: Gemma 2's norms, a norm on each head, and another rope in the windowed layers."""

from dataclasses import replace
from typing import Any

from orpo_exp.kernels.rope import rope_for
from orpo_exp.models.families import gemma2, llama
from orpo_exp.models.family import OLDER_WRAPPER, Family, wrapper
from orpo_exp.models.spec import (
    ModelSpec,
    Weight,
)

_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "final_logit_softcapping": None,
}


def weights(spec: ModelSpec) -> list[Weight]:
    return [*gemma2.weights(spec), *llama.QUERY_KEY_NORMS]


def translate(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config
    slides = llama.all_but_every(config.get("sliding_window_pattern", 6), config)
    kinds = llama.layer_types(config, slides)
    spec = gemma2.translate(llama.without_rope(config) | {"layer_types": kinds})
    local = {"rope_theta": config.get("rope_local_base_freq"), "rope_scaling": None}
    ropes = {
        llama.FULL: rope_for(llama.FULL, spec.head_size, config),
        llama.SLIDING: rope_for(llama.SLIDING, spec.head_size, config, **local),
    }
    return replace(
        spec, ropes=tuple(map(ropes.get, kinds)), query_key_norms="head", attention_cap=None
    )


FAMILY = Family(architecture="Gemma3ForCausalLM", translate=translate, weights=weights)
WRAPPER = wrapper(FAMILY, "Gemma3ForConditionalGeneration", OLDER_WRAPPER)
