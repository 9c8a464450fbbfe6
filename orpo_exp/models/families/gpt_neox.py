"""GPT-NeoX and Pythia."""

from dataclasses import replace
from typing import Any

from orpo_exp.models.families import llama
from orpo_exp.models.family import Family
from orpo_exp.models.layers import Mlp
from orpo_exp.models.spec import (
    QUERY_KEY_VALUE,
    ModelSpec,
    Weight,
    module_weights,
)

_LAYER = "gpt_neox.layers.{}"


def weights(spec: ModelSpec) -> list[Weight]:
    return [
        *module_weights("gpt_neox.embed_in", "tokens"),
        *module_weights(f"{_LAYER}.input_layernorm", "blocks.attention_norm"),
        *module_weights(f"{_LAYER}.attention.query_key_value", *QUERY_KEY_VALUE, groups=spec.heads),
        *module_weights(f"{_LAYER}.attention.dense", "blocks.attention.out"),
        *module_weights(f"{_LAYER}.post_attention_layernorm", "blocks.mlp_norm"),
        *module_weights(f"{_LAYER}.mlp.dense_h_to_4h", "blocks.mlp.up"),
        *module_weights(f"{_LAYER}.mlp.dense_4h_to_h", "blocks.mlp.down"),
        *module_weights("gpt_neox.final_layer_norm", "final_norm"),
        *module_weights("lm_head", "head"),
    ]


def translate(config: dict[str, Any]) -> ModelSpec:
    defaults: dict[str, Any] = {"hidden_act": "gelu", "attention_bias": True}
    defaults["rope_theta"] = config.get("rotary_emb_base")
    config = defaults | {"partial_rotary_factor": config.get("rotary_pct", 0.25)} | config
    return replace(
        llama.translate(config | {"num_key_value_heads": None}, may_rotate_part=True),
        feed_forward=Mlp,
        mlp_bias=True,
        rms_norm=False,
        norm_epsilon=config.get("layer_norm_eps", 1e-5),
        parallel=config.get("use_parallel_residual", True),
    )


FAMILY = Family(
    architecture="GPTNeoXForCausalLM",
    translate=translate,
    weights=weights,
    prefix="gpt_neox.",
    spellings=((("lm_head.", "embed_out."),),),
)
