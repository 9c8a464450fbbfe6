"""The model families, one module each, and the table that users' own join."""

from orpo_exp.errors import OrpoError
from orpo_exp.models.families import (
    falcon,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    granite,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
    t5,
)
from orpo_exp.models.family import Family
from orpo_exp.registry import load_plugins

_FAMILIES: dict[str, Family] = {
    "falcon": falcon.FAMILY,
    "gemma2": gemma2.FAMILY,
    "gemma3": gemma3.WRAPPER,
    "gemma3_text": gemma3.FAMILY,
    "gemma4": gemma4.WRAPPER,
    "gemma4_text": gemma4.FAMILY,
    "gpt2": gpt2.FAMILY,
    "gpt_neox": gpt_neox.FAMILY,
    "granite": granite.FAMILY,
    "granitemoe": granite.WITH_EXPERTS,
    "llama": llama.FAMILY,
    "ministral3": ministral3.FAMILY,
    "mistral": mistral.FAMILY,
    "mistral3": ministral3.WRAPPER,
    "mixtral": mixtral.FAMILY,
    "olmo2": olmo.OLMO_2,
    "olmo3": olmo.OLMO_3,
    "phi3": phi3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5": qwen3_5.WRAPPER,
    "qwen3_5_moe": qwen3_5.WRAPPER_WITH_EXPERTS,
    "qwen3_5_moe_text": qwen3_5.WITH_EXPERTS,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "RefinedWeb": falcon.REFINED_WEB,
    "RefinedWebModel": falcon.REFINED_WEB,
    "smollm3": smollm3.FAMILY,
    "t5": t5.FAMILY,
}


def register_family(model_type: str, family: Family) -> None:
    """Run every checkpoint whose `config.json` has this `model_type` as `family`."""
    _FAMILIES[model_type] = family


def get_family(model_type: str) -> Family:
    if model_type not in _FAMILIES:
        raise OrpoError(f"There is no family {model_type}. Use one of: {', '.join(_FAMILIES)}.")
    return _FAMILIES[model_type]


def family_names() -> list[str]:
    """With those of the installed plugins."""
    load_plugins()
    return sorted(_FAMILIES)
