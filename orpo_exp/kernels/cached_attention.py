"""Attention of one new token a slot, on a cache in which answers share their prompts.

The keys lie in three parts: the trunk that all prompts begin with, blocks that hold the rest of
each prompt once for all its samples, and each answer's own. A part is read once by all its readers,
and the parts' softmaxes are then merged exactly (Hydragen, arXiv 2402.05099).

Shapes: r rows of devices, s slots in a row, n blocks, b tokens in a block, m readers of a block,
h heads, g key heads, d head size.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from orpo_exp.kernels.mask import Adjust, Mask
from orpo_exp.kernels.matmul import matmul
from orpo_exp.kernels.tiled import HIDDEN
from orpo_exp.types import Array


class KeysValues(NamedTuple):
    """For a stack, each has the layers in front."""

    keys: jax.Array  # [rows, g, length, d]
    values: jax.Array


class Cache(NamedTuple):
    trunk: KeysValues  # Its rows are r,
    blocks: KeysValues  # r * n,
    own: KeysValues  # and r * s.


class Readers(NamedTuple):
    """What the shared parts hold, and who reads it. Filler is -1."""

    trunk_positions: Array  # [r, trunk length]
    block_positions: Array  # [r, n, b]
    block_readers: Array  # [r, n, m]: slots
    slot_reads: Array  # [r, s, most blocks of a prompt]: places among the n * m


class _Part(NamedTuple):
    """A softmax over some of the keys, before it is divided by its total."""

    peak: jax.Array  # [rows, queries, h, 1]
    total: jax.Array  # The same.
    mixed: jax.Array  # [rows, queries, h, d]


def cached_attention(
    query: jax.Array,
    cache: Cache,
    new: KeysValues,
    readers: Readers,
    mask: Mask,
    adjust: Adjust | None = None,
    table: Any = None,
) -> jax.Array:
    """`query` is [r * s, 1, h, d]. `mask` is for a slot's own keys, followed by the `new` one."""
    rows = len(readers.slot_reads)

    def attend(queries: jax.Array, at: Array, entries: KeysValues, positions: Array) -> _Part:
        until = jnp.where(positions >= 0, queries.shape[1], 0)
        seen = Mask(jnp.zeros_like(until), until, at, positions, mask.window)
        return _attend(queries, entries, None, seen, adjust, table)

    def by_row(x: Array) -> jax.Array:
        return jnp.reshape(x, (rows, -1, *x.shape[2:]))

    def by_block(x: Array) -> jax.Array:
        return jnp.reshape(x, (-1, *x.shape[2:]))

    queries, positions = by_row(query), by_row(mask.query_positions)
    own = _attend(query, cache.own, new, mask, adjust, table)
    trunk = attend(queries, positions, cache.trunk, readers.trunk_positions)

    asking, at = (by_block(_pick(x, readers.block_readers)) for x in (queries, positions))
    each = attend(asking, at, cache.blocks, by_block(readers.block_positions))
    blocks = _merge_blocks(_Part(*map(by_row, each)), readers)

    parts = zip(map(by_row, own), trunk, blocks, strict=True)
    whole = _merge(_Part(*(jnp.stack(x, axis=2) for x in parts)))
    return (whole.mixed / whole.total).astype(query.dtype).reshape(query.shape)


def _attend(
    query: jax.Array,
    cached: KeysValues,
    new: KeysValues | None,
    mask: Mask,
    adjust: Adjust | None,
    table: Any,
) -> _Part:
    """A `new` key stands after the cached ones, since writing it here would copy the cache."""
    rows, queries, heads, size = query.shape
    key_heads, length = cached.keys.shape[1:3]
    grouped = query.swapaxes(1, 2).reshape(rows, key_heads, -1, size)
    # The keys come first, because a CPU repacks a product's second factor.
    scores = jax.lax.optimization_barrier(matmul("rgkd,rgqd->rgkq", cached.keys, grouped)).mT
    if new is not None:
        latest = (grouped.astype(jnp.float32) * new.keys).sum(axis=-1, keepdims=True)
        scores = jnp.concatenate([scores, latest], axis=-1)
    scores = scores.reshape(rows, heads, queries, -1)
    scores = adjust(scores, table, mask) if adjust else scores
    scores = jnp.where(mask.visible()[:, None], scores, -jnp.inf)
    peak = scores.max(axis=-1, keepdims=True, initial=HIDDEN)
    weights = jnp.exp(scores - peak)
    by_key_head = weights.reshape(rows, key_heads, -1, weights.shape[-1])
    mixed = matmul("rgqk,rgkd->rgqd", by_key_head[..., :length].astype(query.dtype), cached.values)
    if new is not None:
        mixed += by_key_head[..., length:] * new.values
    found = (peak, weights.sum(axis=-1, keepdims=True), mixed.reshape(rows, heads, queries, size))
    return _Part(*(x.swapaxes(1, 2) for x in found))


def _merge(parts: _Part) -> _Part:
    """Of the parts along the third axis."""
    peak = parts.peak.max(axis=2, initial=HIDDEN)
    fade = jnp.exp(parts.peak - peak[:, :, None])
    return _Part(peak, (fade * parts.total).sum(axis=2), (fade * parts.mixed).sum(axis=2))


def _merge_blocks(parts: _Part, readers: Readers) -> _Part:
    """From what each reader found in each block, [r, n * m, ...], to the slots, [r, s, ...]."""
    is_read = (readers.slot_reads >= 0)[..., None, None]
    peaks = jnp.where(is_read, _pick(parts.peak, readers.slot_reads), HIDDEN)
    peak, owners = peaks.max(axis=2), jnp.reshape(readers.block_readers, (len(peaks), -1))
    fade = jnp.exp(jnp.minimum(parts.peak - _pick(peak, owners), 0))
    # A product adds them up, because a gather is slow on a CPU, and a scatter on a GPU varies.
    is_own = (owners[:, None] == jnp.arange(peak.shape[1])[:, None]).astype(jnp.float32)
    return _Part(peak, *(matmul("rsn,rnhd->rshd", is_own, fade * x) for x in parts[1:]))


def _pick(x: jax.Array, places: Array) -> jax.Array:
    """Row by row, so that nothing crosses between devices."""
    return jax.vmap(lambda row, own: jnp.take(row, own, axis=0, mode="clip"))(x, places)
