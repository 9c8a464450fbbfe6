"""Qwen3: Qwen2 without the biases, and with a norm on each head's queries and keys."""

from dataclasses import replace
from typing import Any

from orpo_exp.models.families import llama, qwen2
from orpo_exp.models.family import Family
from orpo_exp.models.spec import ModelSpec, Weight


def weights(spec: ModelSpec) -> list[Weight]:
    return [*llama.weights(spec), *llama.QUERY_KEY_NORMS]


def translate(config: dict[str, Any]) -> ModelSpec:
    return replace(qwen2.any_qwen({"head_dim": 128} | config), query_key_norms="head")


FAMILY = Family(architecture="Qwen3ForCausalLM", translate=translate, weights=weights)
