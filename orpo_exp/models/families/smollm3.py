"""SmolLM3: Llama, with no rope in every fourth layer."""

from dataclasses import replace
from typing import Any

from orpo_exp.models.families import llama
from orpo_exp.models.family import Family
from orpo_exp.models.spec import (
    ModelSpec,
)

_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def translate(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config
    spec, period = llama.translate(config), config.get("no_rope_layer_interval", 4)
    rotates = config.get("no_rope_layers") or llama.all_but_every(period, config)  # 1 has a rope.
    rotates, slides = rotates[: spec.layers], bool(config.get("use_sliding_window"))
    return replace(
        spec,
        ropes=tuple(spec.rope if has_rope else None for has_rope in rotates),
        windows=llama.windows(config, [slides and not has_rope for has_rope in rotates]),
    )


FAMILY = Family(architecture="SmolLM3ForCausalLM", translate=translate, weights=llama.weights)
