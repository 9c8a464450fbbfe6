"""Picks a row's next token. The draw depends on the row's own key, and on no other row."""

import jax
import jax.numpy as jnp

_BLOCK = 256


def pick(
    logits: jax.Array, key: jax.Array, temperature: jax.Array, top_p: jax.Array | None
) -> jax.Array:
    """One of the fewest likeliest tokens that hold `top_p` of the probability. `logits` is [v].

    Sorting a vocabulary is slow. So a token outside that set is drawn again, among likelier ones.
    """
    shares = jax.nn.softmax(logits / temperature)
    if top_p is None:
        return _draw(shares, jax.random.fold_in(key, 0))

    def draw(last: tuple) -> tuple:
        tries, _, floor, _ = last
        token = _draw(jnp.where(shares > floor, shares, 0), jax.random.fold_in(key, tries))
        likelier = jnp.where(shares > shares[token], shares, 0).sum()
        return tries + 1, token, shares[token], likelier >= top_p

    start: tuple = (0, 0, jnp.float32(0), True)
    return jax.lax.while_loop(lambda last: last[-1], draw, start)[1]


def _draw(shares: jax.Array, key: jax.Array) -> jax.Array:
    """A block, and then a token in it, which takes few random numbers. A single number along the
    running sum would be quicker still, but rounding would often change its token."""
    blocks = jnp.pad(shares, (0, -len(shares) % _BLOCK)).reshape(-1, _BLOCK)
    first, second = jax.random.split(key)
    block = jax.random.categorical(first, jnp.log(blocks.sum(axis=1)))
    return block * _BLOCK + jax.random.categorical(second, jnp.log(blocks[block]))
