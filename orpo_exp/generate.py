"""Greedy answers to a few prompts, to show what training changed. It keeps no key-value cache."""

from collections.abc import Collection, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from orpo_exp.batch import Params, TokenRows
from orpo_exp.models.decoder import Architecture


def generate(
    architecture: Architecture,
    params: Params,
    prompts: Sequence[np.ndarray],
    end_ids: Collection[int],
    most_tokens: int,
) -> list[list[int]]:
    """Each answer has its end token, unless it ran out of room."""
    length = min(max(map(len, prompts)) + most_tokens, architecture.spec.max_positions)
    answers = []
    for prompt in prompts:
        tokens = np.zeros((1, length), np.int32)
        tokens[0, : len(prompt)] = prompt
        answer: list[int] = []
        for at in range(len(prompt), min(len(prompt) + most_tokens, length)):
            answer.append(int(_next_token(architecture, params, tokens, at)))
            tokens[0, at] = answer[-1]
            if answer[-1] in end_ids:
                break
        answers.append(answer)
    return answers


@partial(jax.jit, static_argnums=0)
def _next_token(
    architecture: Architecture, params: Params, tokens: jax.Array, at: int
) -> jax.Array:
    """`tokens` is [1, length], and real before `at`."""
    model, length = architecture.bind(params), tokens.shape[1]
    hidden = model(TokenRows(tokens, jnp.arange(length)[None], jnp.full((1, length), length)))
    return model.logits(jax.lax.dynamic_slice_in_dim(hidden, at - 1, 1, axis=1)).argmax()
