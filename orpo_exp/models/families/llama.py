"""Llama, and what shares its layout, such as SmolLM2 and TinyLlama."""

from typing import Any

from orpo_exp.models.spec import DecoderSpec, module_weights
from orpo_exp.ops.rope import make_rope

ARCHITECTURE = "LlamaForCausalLM"
PREFIX = "model."
WEIGHTS = [
    *module_weights("model.embed_tokens", "tokens"),
    *module_weights("model.layers.{}.input_layernorm", "blocks.attention_norm"),
    *module_weights("model.layers.{}.self_attn.q_proj", "blocks.attention.query"),
    *module_weights("model.layers.{}.self_attn.k_proj", "blocks.attention.key"),
    *module_weights("model.layers.{}.self_attn.v_proj", "blocks.attention.value"),
    *module_weights("model.layers.{}.self_attn.o_proj", "blocks.attention.out"),
    *module_weights("model.layers.{}.post_attention_layernorm", "blocks.mlp_norm"),
    *module_weights("model.layers.{}.mlp.gate_proj", "blocks.mlp.gate"),
    *module_weights("model.layers.{}.mlp.up_proj", "blocks.mlp.up"),
    *module_weights("model.layers.{}.mlp.down_proj", "blocks.mlp.down"),
    *module_weights("model.norm", "final_norm"),
    *module_weights("lm_head", "head"),
]


def translate(config: dict[str, Any]) -> DecoderSpec:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    max_positions = config.get("max_position_embeddings", 2048)
    # transformers 5 writes `rope_parameters`; before, it was `rope_theta` and `rope_scaling`.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {"rope_theta": float(config.get("rope_theta", 10_000)), **rope}
    return DecoderSpec(
        vocab_size=config["vocab_size"],
        width=config["hidden_size"],
        layers=config["num_hidden_layers"],
        heads=heads,
        key_heads=config.get("num_key_value_heads") or heads,
        head_size=head_size,
        mlp_width=config["intermediate_size"],
        max_positions=max_positions,
        activation=config.get("hidden_act", "silu"),
        gated_mlp=True,
        rms_norm=True,
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        tied_head=config.get("tie_word_embeddings", False),
        rope=make_rope(head_size, rope, max_positions),
    )
