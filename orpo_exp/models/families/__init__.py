"""The model families, one module each, and the table that users' own join."""

from orpo_exp.errors import OrpoError
from orpo_exp.models.families import falcon, gemma2, gpt2, llama, mistral, phi3, qwen2, qwen3, t5
from orpo_exp.models.family import Family
from orpo_exp.registry import load_plugins

_FAMILIES: dict[str, Family] = {}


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


for _module in (falcon, gemma2, gpt2, llama, mistral, phi3, qwen2, qwen3, t5):
    register_family(_module.__name__.rpartition(".")[2], _module.FAMILY)
