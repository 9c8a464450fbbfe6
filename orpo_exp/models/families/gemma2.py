"""Gemma 2: four norms a layer, capped scores and logits, and a window in every other layer."""

from dataclasses import replace
from typing import Any

from orpo_exp.models.families import llama
from orpo_exp.models.family import Family
from orpo_exp.models.spec import ModelSpec, Weight, module_weights, only

_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}


def weights(spec: ModelSpec) -> list[Weight]:
    return llama.weights_but(
        spec,
        *module_weights(f"{llama.LAYER}.post_attention_layernorm", "blocks.attention_output_norm"),
        *module_weights(f"{llama.LAYER}.pre_feedforward_layernorm", "blocks.mlp_norm"),
        *module_weights(f"{llama.LAYER}.post_feedforward_layernorm", "blocks.mlp_output_norm"),
    )


def translate(config: dict[str, Any]) -> ModelSpec:
    config = _DEFAULTS | config
    only(config, use_bidirectional_attention=False, mlp_bias=False)
    spec = llama.translate(config)
    return replace(
        spec,
        activation=config.get("hidden_activation") or "gelu_pytorch_tanh",
        query_scale=config.get("query_pre_attn_scalar", 256) ** -0.5,
        windows=llama.windows(config, [layer % 2 == 0 for layer in range(spec.layers)]),
        output_norms=True,
        norm_offset=1.0,
        embedding_scale=spec.width**0.5,
        attention_cap=config.get("attn_logit_softcapping", 50.0),
        logit_cap=config.get("final_logit_softcapping", 30.0),
    )


FAMILY = Family(architecture="Gemma2ForCausalLM", translate=translate, weights=weights)
