"""Fits the template and the model to each other: its markers, its end token and its arguments."""

import re

from tokenizers import AddedToken

from orpo_exp.config.settings import Config
from orpo_exp.console import notice, warn
from orpo_exp.data.chat import ChatFormat
from orpo_exp.data.template import model_template
from orpo_exp.errors import OrpoError
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.hf.template_tokens import choose_tokens, untrained, with_tokens
from orpo_exp.storage.summary import TemplateTokens

_REMEDY = "Add model.add_tokens=true to"


def make_chat(
    config: Config, model: ModelFolder, template: str | None
) -> tuple[ChatFormat, list[int]]:
    """Also the ids that `model.add_tokens` added to the tokenizer."""
    data, tokenizer = config.data, model.load_tokenizer()
    chat = ChatFormat(tokenizer, data.chat_template, template, data.template_args)
    for name in data.template_args:
        if not re.search(rf"\b{re.escape(name)}\b", chat.template):
            warn(f"the chat template never reads data.template_args.{name}, so it has no effect.")
    if not (config.model.add_tokens and (missing := chat.missing_markers())):
        return chat, []
    if model.spec.encoder is not None:
        raise OrpoError("model.add_tokens is for decoders, which have turns. Leave it out.")
    tokens = [AddedToken(marker, special=True, normalized=False) for marker in missing]
    tokenizer.add_tokens(tokens, special_tokens=True)
    notice(f"{', '.join(missing)} were added to the tokenizer.")
    added = tokenizer.convert_tokens_to_ids(missing)
    return ChatFormat(tokenizer, data.chat_template, template, data.template_args), added


def with_template_tokens(
    config: Config, model: ModelFolder, chat: ChatFormat, added: list[int], has_weights: bool
) -> ModelFolder:
    if not config.model.add_tokens:
        return model
    if not has_weights:
        size = max([model.spec.vocab_size, *(token + 1 for token in added)])
        return with_tokens(
            model, TemplateTokens(ids=sorted({*added, chat.end_id}), vocab_size=size)
        )
    known = chat.tokenizer.get_added_vocab()
    markers = [known[marker] for marker in chat.renderer.markers() if marker in known]
    return with_tokens(model, choose_tokens(model, added, markers, chat.end_id, chat.eos_id))


def warn_of_unknown_tokens(config: Config, model: ModelFolder, chat: ChatFormat) -> None:
    """For data that used the template."""
    if config.model.add_tokens:
        return
    end = chat.tokenizer.decode([chat.end_id])
    own = (
        model_template(chat.tokenizer) or ""
    )  # A model has learnt its own markers, even in pieces.
    if missing := [marker for marker in chat.missing_markers() if marker not in own]:
        warn(
            f"the template's markers {', '.join(missing)} are not tokens of {model.name}, so each "
            f"is spelled in pieces, and answers end with {end}. "
            f"{_REMEDY} add and train them."
        )
    elif config.task == "train" and config.model.lora.rank and untrained(model, [chat.end_id]):
        warn(
            f"{model.name} was never trained on the end token {end}, "
            f"and LoRA leaves it so. The model will not learn to stop. {_REMEDY} train it."
        )
