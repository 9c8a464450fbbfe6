"""A reference model that is not the one being trained or evaluated."""

from dataclasses import replace

import numpy as np

from orpo_exp.data.stream import Subset
from orpo_exp.errors import OrpoError
from orpo_exp.evaluation.scores import score_subset, sums
from orpo_exp.hf.continuing import check_adapter
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.hf.model_card import earlier_stages
from orpo_exp.hf.template_tokens import with_tokens
from orpo_exp.hf.weights import load_params, with_resolved_head
from orpo_exp.storage.summary import TemplateTokens
from orpo_exp.tasks.inputs import Inputs
from orpo_exp.training.layout import Layout
from orpo_exp.types import Weights


def load_reference(inputs: Inputs, model: ModelFolder, like: Layout) -> tuple[Layout, Weights]:
    """It scores the same token ids, on the same devices as `like`."""
    model = _with_same_tokens(inputs, with_resolved_head(model))
    has_bias = model.spec.alibi or model.spec.encoder is not None
    is_fused = like.architecture.fused_attention and not has_bias
    architecture = replace(like.architecture, spec=model.spec, lora=None, fused_attention=is_fused)
    check_adapter(model)
    params = load_params(model, architecture.shapes(like.mesh)[0], used_as=architecture.dtype)
    return replace(like, architecture=architecture), (params, {})


def reference_sums(inputs: Inputs, model: ModelFolder, like: Layout, subset: Subset) -> np.ndarray:
    """[examples, 2]: each answer's summed log-probability under `model`."""
    return sums(score_subset(*load_reference(inputs, model, like), subset, "Reference"))


def _with_same_tokens(inputs: Inputs, model: ModelFolder) -> ModelFolder:
    """Tokens that a run added start as they did in that run."""
    stages, added = earlier_stages(inputs.model), inputs.model.template_tokens
    if added is None and stages and stages[-1]["start"]["fingerprint"] == model.fingerprint:
        stored = stages[-1].get("template_tokens")
        added = TemplateTokens.model_validate(stored) if stored else None
    theirs, ours = model.load_tokenizer().get_vocab(), inputs.chat.tokenizer.get_vocab()
    differing = {number for token, number in ours.items() if theirs.get(token) != number}
    longest = inputs.corpus.index["lengths"][:, :2].sum(axis=1).max()
    fault = None
    if differing - set(added.ids if added else ()):
        fault = "has another tokenizer"
    elif (model.spec.encoder is None) != (inputs.model.spec.encoder is None):
        fault = "is another kind of model"
    elif longest > model.spec.max_positions:
        fault = f"reads only {model.spec.max_positions} tokens"
    if fault:
        raise OrpoError(
            f"The reference model {model.name} {fault}, so it can't score the tokens of "
            f"{inputs.model.name}. Set loss.reference to a model that can."
        )
    is_start = inputs.model.template_tokens is None or model.fingerprint == inputs.model.fingerprint
    return with_tokens(model, added) if differing or is_start else model
