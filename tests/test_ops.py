"""The tiled operations against their plain definitions, values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from orpo_exp.batch import Example
from orpo_exp.data.pack import Microbatch, pack
from orpo_exp.ops import attention, logprobs


def assert_same_value_and_gradients(ours, plain, *inputs):
    def probe(function):
        def run(*inputs):
            value, backward = jax.vjp(function, *inputs)
            return value, backward(jnp.cos(jnp.arange(value.size)).reshape(value.shape))

        return jax.tree.leaves(jax.jit(run)(*inputs))

    for found, expected in zip(probe(ours), probe(plain), strict=True):
        np.testing.assert_allclose(found, expected, atol=3e-5)


@pytest.mark.parametrize("window", [None, 5])
def test_tiled_attention(window, monkeypatch):
    monkeypatch.setattr(attention, "tile_size", lambda: 8)
    random = np.random.RandomState(0)
    examples = [Example(*(np.ones(n, int) for n in random.randint(1, 12, 3))) for _ in range(4)]
    rows = pack(examples, Microbatch(99, [[0, 1, 2], [3]]), True).inputs
    mask = attention.causal_mask(rows.visible_until, rows.positions, window)
    tiled = attention.tile_mask(mask)
    assert tiled.counts.sum() < 13 * 14 / 2 / 2  # Most of even the causal tiles are skipped.

    def plain(query, key, value):
        return jax.nn.dot_product_attention(query, key, value, mask=mask[:, None], scale=1.0)

    inputs = [random.normal(size=(2, 99, heads, 4)).astype(np.float32) for heads in (6, 2, 2)]
    assert_same_value_and_gradients(lambda *qkv: attention.attention(*qkv, tiled), plain, *inputs)


@pytest.mark.parametrize("share", [1.0, 0.3, 0.0])
def test_chunked_logprobs(share, monkeypatch):
    monkeypatch.setattr(logprobs, "tile_shape", lambda vocab: (8, 16))  # Neither divides.
    random = np.random.RandomState(0)
    hidden, head = (random.normal(size=s).astype(np.float32) for s in ((2, 29, 6), (45, 6)))
    guesses = (hidden @ head.T).argmax(-1)
    targets = np.where(random.rand(2, 29) < 0.3, guesses, random.randint(0, 45, (2, 29)))
    wanted = random.rand(2, 29) < share

    def plain(hidden, head):
        every = jax.nn.log_softmax(hidden @ head.T)
        return wanted * jnp.take_along_axis(every, targets[..., None], -1)[..., 0]

    def ours(hidden, head):
        return logprobs.target_logprobs(hidden, head, targets, wanted)

    assert_same_value_and_gradients(lambda *inputs: ours(*inputs)[0], plain, hidden, head)
    np.testing.assert_array_equal(ours(hidden, head)[1], wanted & (targets == guesses))


def test_logits_are_never_held_whole():
    tokens, vocab = 2048, 32768
    targets = np.zeros((1, tokens), np.int32)

    def total(hidden, head):
        return logprobs.target_logprobs(hidden, head, targets, targets == 0)[0].sum()

    gradient = jax.jit(jax.grad(total, (0, 1))).lower(
        jnp.ones((1, tokens, 8)), jnp.ones((vocab, 8))
    )
    assert gradient.compile().memory_analysis().temp_size_in_bytes < tokens * vocab * 4 / 10
