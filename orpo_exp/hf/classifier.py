"""A reward model, which transformers knows as a sequence classifier with one output."""

import re
from dataclasses import replace
from typing import Any

from orpo_exp.errors import OrpoError
from orpo_exp.hf.folder import ModelFolder

_SUFFIX = "ForSequenceClassification"


def as_reward_model(model: ModelFolder, tokenizer: Any) -> ModelFolder:
    """With the config that its export will have. A model that lacks the head gets a new one."""
    import transformers

    name = re.sub("(ForCausalLM|LMHeadModel)$", _SUFFIX, model.family.architecture)
    if not name.endswith(_SUFFIX) or name not in dir(transformers):
        raise OrpoError(
            f"loss=reward needs a text decoder that transformers has a sequence classifier for, "
            f"and {model.name} is a {model.config['model_type']}. Use another model.path."
        )
    known = (model.config.get("pad_token_id"), tokenizer.pad_token_id, tokenizer.eos_token_id)
    own = {
        "architectures": [name],
        "id2label": {"0": "LABEL_0"},
        "label2id": {"LABEL_0": 0},
        "pad_token_id": next(token for token in known if token is not None and token >= 0),
    }
    # In transformers, Llama and its kin never train the embedding of their config's padding token,
    # even where a template uses it to end a turn.
    frozen = known[0] if model.family.prefix == "model." else None
    return replace(model, config=model.config | own, has_score_head=True, frozen_token=frozen)


def as_saved(model: ModelFolder) -> ModelFolder:
    """For a config that a run has written."""
    names = model.config.get("architectures") or ()
    return replace(model, has_score_head=any(name.endswith(_SUFFIX) for name in names))
