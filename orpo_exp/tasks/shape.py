"""What a task can know of its model with no weights and no tokenizer."""

from pathlib import Path

from orpo_exp.config.settings import Config
from orpo_exp.errors import OrpoError
from orpo_exp.hf.folder import ModelFolder, find_model

_DEFAULT_MAX_LENGTH = 1024
# In its preset, this would mix with the config of a recipe's model.
_DEFAULT_MODEL = {
    "_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def model_shape(config: Config) -> ModelFolder:
    """For a task that needs no weights. A preset carries its config, so nothing is downloaded."""
    for carried in (config.plan.config or {}, _DEFAULT_MODEL):
        if carried.get("_name_or_path") == config.model.path and config.model.revision is None:
            return ModelFolder(config.model.path, Path(), None, carried)
    return find_model(config.model.path, config.model.revision, config.model.base_path)


def pick_max_length(config: Config, model: ModelFolder) -> int:
    limit = model.spec.max_positions
    max_length = config.data.max_length or min(_DEFAULT_MAX_LENGTH, limit)
    if max_length > limit:
        raise OrpoError(
            f"data.max_length={max_length} is more than the {limit} tokens that {model.name} "
            f"can take. Use data.max_length={limit} or less."
        )
    return max_length
