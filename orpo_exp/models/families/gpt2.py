"""GPT-2 and DistilGPT2."""

from typing import Any

from orpo_exp.models.attention import SelfAttention
from orpo_exp.models.family import Family
from orpo_exp.models.layers import Mlp
from orpo_exp.models.spec import QUERY_KEY_VALUE, ModelSpec, Weight, module_weights, only


def weights(spec: ModelSpec) -> list[Weight]:
    return [
        *module_weights("transformer.wte", "tokens"),
        *module_weights("transformer.wpe", "positions"),
        *module_weights("transformer.h.{}.ln_1", "blocks.attention_norm"),
        *module_weights("transformer.h.{}.attn.c_attn", *QUERY_KEY_VALUE, transposed=True),
        *module_weights("transformer.h.{}.attn.c_proj", "blocks.attention.out", transposed=True),
        *module_weights("transformer.h.{}.ln_2", "blocks.mlp_norm"),
        *module_weights("transformer.h.{}.mlp.c_fc", "blocks.mlp.up", transposed=True),
        *module_weights("transformer.h.{}.mlp.c_proj", "blocks.mlp.down", transposed=True),
        *module_weights("transformer.ln_f", "final_norm"),
        *module_weights("lm_head", "head"),
    ]


def translate(config: dict[str, Any]) -> ModelSpec:
    only(config, add_cross_attention=False)
    head_size = config["n_embd"] // config["n_head"]
    return ModelSpec(
        vocab_size=config["vocab_size"],
        width=config["n_embd"],
        layers=config["n_layer"],
        heads=config["n_head"],
        num_kv_heads=config["n_head"],
        head_size=head_size,
        mlp_width=config.get("n_inner") or 4 * config["n_embd"],
        max_positions=config.get("n_positions", 1024),
        activation=config.get("activation_function", "gelu_new"),
        mixer=SelfAttention,
        feed_forward=Mlp,
        rms_norm=False,
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        tied_head=config.get("tie_word_embeddings", True),
        query_scale=head_size**-0.5 if config.get("scale_attn_weights", True) else 1.0,
        query_key_value_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        learned_positions=True,
        scale_by_depth=config.get("scale_attn_by_inverse_layer_idx", False),
    )


FAMILY = Family(
    architecture="GPT2LMHeadModel", translate=translate, weights=weights, prefix="transformer."
)
