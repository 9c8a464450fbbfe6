"""Attention over packed rows, tile by tile, skipping the tiles that the mask empties.

The softmax is accumulated online and recomputed for the gradient, so memory is linear in the
row's length. Loops whose length depends on the data have no automatic gradient, hence `custom_vjp`.

Shapes: n tiles along a row, r rows, h key heads, t tokens in a tile, d head size, and
q = t times the query heads that share a key head.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from orpo_exp.batch import Array
from orpo_exp.ops.matmul import matmul

ATTENTION_RESULT = "attention_result"  # For rematerialisation policies.
_HIDDEN = -1e30  # Finite, so that a tile in which a query sees nothing gives no NaN.

Triple = tuple[jax.Array, jax.Array, jax.Array]


class TiledMask(NamedTuple):
    """A mask cut into tiles. It is built once and serves every layer."""

    visible: jax.Array  # [n queries, n keys, r, t, t]
    key_tiles: jax.Array  # [n, n], for each query tile, the key tiles that matter first
    counts: jax.Array  # [n], how many of them matter

    @property
    def rows(self) -> int:
        return self.visible.shape[2]


def tile_size() -> int:
    """Small tiles stay in a CPU's cache; an accelerator needs large ones to keep busy."""
    return 128 if jax.default_backend() == "cpu" else 512


def causal_mask(visible_until: Array, positions: Array, window: int | None) -> jax.Array:
    """[r, length, length]. The window goes by position: a row's index also counts other answers."""
    index = jnp.arange(visible_until.shape[1])
    query, key = index[None, :, None], index[None, None, :]
    mask = (key <= query) & (query < visible_until[:, None, :])
    if window is not None:
        mask &= positions[:, :, None] - positions[:, None, :] < window
    return mask


def tile_mask(mask: jax.Array) -> TiledMask:
    """`mask` is [r, length, length], and every query must see at least itself."""
    rows, length, _ = mask.shape
    tile = min(tile_size(), length)
    spare = -length % tile
    tiles = (length + spare) // tile
    mask = jnp.pad(mask, ((0, 0), (0, spare), (0, spare))) | jnp.eye(length + spare, dtype=bool)
    visible = mask.reshape(rows, tiles, tile, tiles, tile).transpose(1, 3, 0, 2, 4)
    matters = visible.any(axis=(2, 3, 4))
    return TiledMask(visible, jnp.argsort(~matters, axis=1), matters.sum(axis=1))


def attention(query: jax.Array, key: jax.Array, value: jax.Array, mask: TiledMask) -> jax.Array:
    """`query` is [r, length, heads, d], already scaled; `key` and `value` are [r, length, h, d]."""
    rows, length, heads, size = query.shape
    key_heads = key.shape[2]
    tiles, tile = mask.visible.shape[0], mask.visible.shape[-1]

    def to_tiles(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, 0), (0, tiles * tile - length), (0, 0), (0, 0)))
        x = x.reshape(rows, tiles, tile, key_heads, -1, size).transpose(1, 0, 3, 4, 2, 5)
        return x.reshape(tiles, rows, key_heads, -1, size)

    out = _attend(to_tiles(query), to_tiles(key), to_tiles(value), mask)
    out = out.reshape(tiles, rows, key_heads, -1, tile, size).transpose(1, 0, 4, 2, 3, 5)
    return out.reshape(rows, tiles * tile, heads, size)[:, :length]


def _tile_scores(query: jax.Array, key: jax.Array, visible: jax.Array) -> jax.Array:
    """[r, h, q, t] from one tile of queries and one of keys."""
    scores = matmul("rhqd,rhtd->rhqt", query, key)
    group = query.shape[2] // key.shape[2]
    return jnp.where(jnp.tile(visible, (1, group, 1))[:, None], scores, _HIDDEN)


@jax.custom_vjp
def _attend(query: jax.Array, key: jax.Array, value: jax.Array, mask: TiledMask) -> jax.Array:
    return _forward(query, key, value, mask)[0]


def _forward(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: TiledMask
) -> tuple[jax.Array, tuple]:
    def query_tile(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries = query[i]

        def add_key_tile(turn: jax.Array, running: Triple) -> Triple:
            peak, total, out = running
            j = mask.key_tiles[i, turn]
            scores = _tile_scores(queries, key[j], mask.visible[i, j])
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            mixed = matmul("rhqt,rhtd->rhqd", weights.astype(value.dtype), value[j])
            return new_peak, total * fade + weights.sum(axis=-1, keepdims=True), out * fade + mixed

        zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        start = (zeros + _HIDDEN, zeros, jnp.zeros(queries.shape, jnp.float32))
        peak, total, out = jax.lax.fori_loop(0, mask.counts[i], add_key_tile, start)
        return (out / total).astype(query.dtype), peak + jnp.log(total)

    out, log_total = jax.lax.map(query_tile, jnp.arange(query.shape[0]))
    out = checkpoint_name(out, ATTENTION_RESULT)
    return out, (query, key, value, mask, out, checkpoint_name(log_total, ATTENTION_RESULT))


def _backward(saved: tuple, d_out: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    query, key, value, mask, out, log_total = saved
    overlap = (d_out.astype(jnp.float32) * out).sum(axis=-1, keepdims=True)  # [n, r, h, q, 1]

    def query_tile(sums: tuple, i: jax.Array) -> tuple[tuple, jax.Array]:
        queries, d_outs = query[i], d_out[i]

        def add_key_tile(turn: jax.Array, running: Triple) -> Triple:
            d_queries, d_key, d_value = running
            j = mask.key_tiles[i, turn]
            weights = jnp.exp(_tile_scores(queries, key[j], mask.visible[i, j]) - log_total[i])
            d_weights = matmul("rhqd,rhtd->rhqt", d_outs, value[j])
            d_scores = (weights * (d_weights - overlap[i])).astype(query.dtype)
            d_keys = matmul("rhqt,rhqd->rhtd", d_scores, queries)
            d_values = matmul("rhqt,rhqd->rhtd", weights.astype(query.dtype), d_outs)
            return (
                d_queries + matmul("rhqt,rhtd->rhqd", d_scores, key[j]),
                jax.lax.dynamic_update_index_in_dim(d_key, d_key[j] + d_keys, j, 0),
                jax.lax.dynamic_update_index_in_dim(d_value, d_value[j] + d_values, j, 0),
            )

        start = (jnp.zeros(queries.shape, jnp.float32), *sums)
        d_queries, d_key, d_value = jax.lax.fori_loop(0, mask.counts[i], add_key_tile, start)
        return (d_key, d_value), d_queries

    zeros = jnp.zeros(key.shape, jnp.float32)
    (d_key, d_value), d_query = jax.lax.scan(query_tile, (zeros, zeros), jnp.arange(len(query)))
    return d_query.astype(query.dtype), d_key.astype(key.dtype), d_value.astype(value.dtype), None


_attend.defvjp(_forward, _backward)
