"""The transformer block, and the scan that runs a stack of them."""

from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from orpo_exp.kernels.attention import attention
from orpo_exp.kernels.mask import Adjust, Mask
from orpo_exp.kernels.rope import rotate
from orpo_exp.kernels.tiled import ATTENTION_RESULT
from orpo_exp.models.layers import MATMUL_RESULT, Linear, Norm
from orpo_exp.models.spec import ModelSpec
from orpo_exp.parallel.mesh import constrain

# What a layer keeps for the backward pass. It recomputes the rest.
REMAT_POLICIES = {
    "none": jax.checkpoint_policies.everything_saveable,
    "light": jax.checkpoint_policies.save_only_these_names(MATMUL_RESULT, ATTENTION_RESULT),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class KeysValues(NamedTuple):
    keys: jax.Array  # [rows, length, key heads, head size]; for a stack, with layers in front
    values: jax.Array


class Cache(NamedTuple):
    """Generation's keys and values. New tokens' are written from `filled` on."""

    entries: KeysValues
    filled: jax.Array  # []


class View(NamedTuple):
    """How the tokens of a stack see a set of keys, in every layer."""

    mask: Mask
    rotation: tuple[jax.Array, jax.Array] | None = None
    adjust: Adjust | None = None
    table: jax.Array | None = None  # For `adjust`.
    fused: bool = False  # Whether to use the device's own kernel.


class Memory(NamedTuple):
    """What a decoder reads of its encoder."""

    entries: KeysValues
    mask: Mask


def head_projection(spec: ModelSpec, layers: int, heads: int) -> Linear:
    outputs = ("heads", heads * spec.head_size)
    return Linear(layers, ("embed", spec.width), outputs, spec.query_key_value_bias)


def split_heads(x: jax.Array, rows: int, head_size: int) -> jax.Array:
    return constrain(x.reshape(rows, len(x) // rows, -1, head_size), "rows", None, "heads", None)


class CrossAttention(nnx.Module):
    """Attention to keys and values that are made elsewhere."""

    def __init__(self, spec: ModelSpec, layers: int) -> None:
        self.head_size = spec.head_size
        heads = ("heads", spec.heads * spec.head_size)
        self.query = head_projection(spec, layers, spec.heads)
        self.out = Linear(layers, heads, ("embed", spec.width), spec.attention_out_bias)

    def __call__(self, x: jax.Array, memory: Memory) -> jax.Array:
        query = split_heads(self.query(x), len(memory.mask.first), self.head_size)
        return self.out(attention(query, *memory.entries, memory.mask).reshape(len(x), -1))


class SelfAttention(nnx.Module):
    def __init__(self, spec: ModelSpec, layers: int) -> None:
        self.head_size = spec.head_size
        heads = ("heads", spec.heads * spec.head_size)
        self.query = head_projection(spec, layers, spec.heads)
        self.key = head_projection(spec, layers, spec.num_kv_heads)
        # Without one of these, the key's bias adds the same to all of a query's scores, and so has
        # no effect. Its gradient is then rounding noise, which Adam would turn into real steps.
        self.key.bias_matters = bool(spec.rope or spec.head_norms or spec.attention_cap)
        self.value = head_projection(spec, layers, spec.num_kv_heads)
        self.out = Linear(layers, heads, ("embed", spec.width), spec.attention_out_bias)
        self.query_norm = Norm(spec, layers, spec.head_size) if spec.head_norms else None
        self.key_norm = Norm(spec, layers, spec.head_size) if spec.head_norms else None

    def __call__(
        self, x: jax.Array, view: View, scale: jax.Array, cache: Cache | None
    ) -> tuple[jax.Array, KeysValues | None]:
        query, key, value = (
            split_heads(project(x), len(view.mask.first), self.head_size)
            for project in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if view.rotation is not None:
            query, key = rotate(query, *view.rotation), rotate(key, *view.rotation)
        if cache is not None:
            key, value = (
                jax.lax.dynamic_update_slice_in_dim(old, new, cache.filled, axis=1)
                for old, new in zip(cache.entries, (key, value), strict=True)
            )
        query = (query * scale).astype(x.dtype)
        how = (view.adjust, view.table, cache is None, view.fused)
        mixed = attention(query, key, value, view.mask, *how)
        return self.out(mixed.reshape(len(x), -1)), cache and KeysValues(key, value)


class Block(nnx.Module):
    def __init__(self, spec: ModelSpec, layers: int, reads_encoder: bool = False) -> None:
        def norm(is_there: bool) -> Norm | None:
            return Norm(spec, layers) if is_there else None

        self.spec, self.layers = spec, layers
        self.attention_norm = Norm(spec, layers)
        self.attention = spec.mixer(spec, layers)
        self.attention_output_norm = norm(spec.output_norms)
        self.cross_norm = norm(reads_encoder)
        self.cross_attention = CrossAttention(spec, layers) if reads_encoder else None
        self.mlp_norm = norm(not spec.shared_norm)
        self.mlp = spec.feed_forward(spec, layers)
        self.mlp_output_norm = norm(spec.output_norms)

    def __call__(
        self, x: jax.Array, view: View, scale: jax.Array, memory: Memory | None, cache: Cache | None
    ) -> tuple[jax.Array, KeysValues | None]:
        """One layer. `x` is [rows * length, width]."""
        x = constrain(x, "rows", None)
        normed = self.attention_norm(x)
        attended, entries = self.attention(normed, view, scale, cache)
        y = x + _through(self.attention_output_norm, attended)
        if self.cross_attention is not None and memory is not None:
            y += self.cross_attention(_through(self.cross_norm, y), memory)
        if self.mlp_norm is not None:
            normed = self.mlp_norm(x if self.spec.parallel else y)
        return constrain(
            y + _through(self.mlp_output_norm, self.mlp(normed)), "rows", None
        ), entries


def _through(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)


def run_stack(
    blocks: Block,
    x: jax.Array,
    view: View,
    remat: str,
    memory: Memory | None = None,
    cache: Cache | None = None,
) -> tuple[jax.Array, KeysValues | None]:
    """Every layer in turn. With a `cache`, also its new entries."""
    spec, keys = blocks.spec, view.mask.first.shape[1]
    depth = np.arange(1, blocks.layers + 1) if spec.scale_by_depth else np.ones(blocks.layers)
    scales = np.asarray(spec.query_scale / depth, np.float32)
    windows = np.array([window or keys for window in spec.windows], np.int32)

    def layer(x: jax.Array, own: tuple) -> tuple[jax.Array, KeysValues | None]:
        block, scale, window, remembered, cached = own
        return block(
            x,
            view._replace(mask=view.mask._replace(window=window)),
            scale,
            memory and memory._replace(entries=remembered),
            cache and cache._replace(entries=cached),
        )

    by_layer = (blocks, scales, windows if (windows < keys).any() else None)
    body = jax.checkpoint(layer, policy=REMAT_POLICIES[remat], prevent_cse=False)
    return jax.lax.scan(body, x, (*by_layer, memory and memory.entries, cache and cache.entries))
