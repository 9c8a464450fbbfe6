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
    tokens = np.stack([np.pad(prompt, (0, length - len(prompt))) for prompt in prompts])
    ends = np.array([len(prompt) for prompt in prompts])
    going = ends < length
    for _ in range(most_tokens):
        if not going.any():
            break
        guesses = np.asarray(_next_tokens(architecture, params, tokens, ends))
        tokens[going, ends[going]] = guesses[going]
        ends = ends + going
        going &= (ends < length) & ~np.isin(guesses, list(end_ids))
    spans = zip(tokens, prompts, ends, strict=True)
    return [row[len(prompt) : end].tolist() for row, prompt, end in spans]


@partial(jax.jit, static_argnums=0)
def _next_tokens(
    architecture: Architecture, params: Params, tokens: jax.Array, ends: jax.Array
) -> jax.Array:
    """`tokens` is [rows, length], and real before `ends`, [rows]."""
    model, (rows, length) = architecture.bind(params), tokens.shape
    positions = jnp.tile(jnp.arange(length), (rows, 1))
    hidden = model(TokenRows(tokens, positions, jnp.full_like(tokens, length)))
    return model.logits(hidden[jnp.arange(rows), ends - 1][:, None])[:, 0].argmax(axis=-1)
