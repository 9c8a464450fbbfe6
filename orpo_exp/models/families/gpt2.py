"""GPT-2 and DistilGPT2."""

from typing import Any

from orpo_exp.models.spec import DecoderSpec, module_weights

_QUERY_KEY_VALUE = ("blocks.attention.query", "blocks.attention.key", "blocks.attention.value")

ARCHITECTURE = "GPT2LMHeadModel"
PREFIX = "transformer."
WEIGHTS = [
    *module_weights("transformer.wte", "tokens"),
    *module_weights("transformer.wpe", "positions"),
    *module_weights("transformer.h.{}.ln_1", "blocks.attention_norm"),
    *module_weights("transformer.h.{}.attn.c_attn", *_QUERY_KEY_VALUE, transposed=True),
    *module_weights("transformer.h.{}.attn.c_proj", "blocks.attention.out", transposed=True),
    *module_weights("transformer.h.{}.ln_2", "blocks.mlp_norm"),
    *module_weights("transformer.h.{}.mlp.c_fc", "blocks.mlp.up", transposed=True),
    *module_weights("transformer.h.{}.mlp.c_proj", "blocks.mlp.down", transposed=True),
    *module_weights("transformer.ln_f", "final_norm"),
    *module_weights("lm_head", "head"),
]


def translate(config: dict[str, Any]) -> DecoderSpec:
    return DecoderSpec(
        vocab_size=config["vocab_size"],
        width=config["n_embd"],
        layers=config["n_layer"],
        heads=config["n_head"],
        key_heads=config["n_head"],
        head_size=config["n_embd"] // config["n_head"],
        mlp_width=config.get("n_inner") or 4 * config["n_embd"],
        max_positions=config.get("n_positions", 1024),
        activation=config.get("activation_function", "gelu_new"),
        gated_mlp=False,
        rms_norm=False,
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        attention_bias=True,
        mlp_bias=True,
        tied_head=config.get("tie_word_embeddings", True),
        rope=None,
        scale_by_head_size=config.get("scale_attn_weights", True),
        scale_by_depth=config.get("scale_attn_by_inverse_layer_idx", False),
    )
