"""Attention: picks a kernel, and gives each device its own rows and heads to run it on."""

from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from orpo_exp.kernels.mask import Adjust, Mask, SoftCap
from orpo_exp.kernels.matmul import matmul
from orpo_exp.kernels.tiled import tiled_attention
from orpo_exp.parallel.mesh import partition, platform

_LARGEST_FUSED_HEAD = 256  # A larger one's blocks would outgrow the kernels' fast memory.


def has_fused_kernel(device: Any) -> bool:
    """Triton needs an NVIDIA GPU from Ampere on."""
    if device.platform != "gpu":
        return device.platform == "tpu"
    capability = str(getattr(device, "compute_capability", "8.0")).partition(".")[0]
    return device.device_kind.startswith("NVIDIA") and capability.isdigit() and int(capability) >= 8


def pick_kernel(platform: str, fused: bool, is_causal: bool = True) -> str:
    if fused and platform == "gpu":
        return "triton"
    return "splash" if fused and platform == "tpu" and is_causal else "tiled"


def plain_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    adjust: Adjust | None = None,
    table: Any = None,
) -> jax.Array:
    """The definition, with every score held at once. The kernels are checked against it."""
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = matmul("rqhd,rkhd->rhqk", query, key)
    scores = adjust(scores, table, mask) if adjust else scores
    weights = jax.nn.softmax(jnp.where(mask.visible()[:, None], scores, -jnp.inf))
    return matmul("rhqk,rkhd->rqhd", weights, value)


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    adjust: Adjust | None = None,
    table: jax.Array | None = None,
    is_causal: bool = False,
    fused: bool = False,
) -> jax.Array:
    """`query` is [rows, length, heads, d], already scaled. `key` and `value` may have fewer heads.

    `table`, [entries, heads], is for `adjust`. `is_causal` promises that the keys are the queries'
    own tokens, and that each sees itself. `fused` asks for the device's own kernel.
    """
    mesh = jax.sharding.get_abstract_mesh()
    can_place = not mesh.empty or jax.device_count() == 1  # The compiler can't split a kernel.
    fused = fused and can_place and table is None and query.shape[-1] <= _LARGEST_FUSED_HEAD
    kernel = pick_kernel(platform(), fused, is_causal)

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, table: jax.Array | None
    ) -> jax.Array:
        if kernel == "tiled":
            return tiled_attention(query, key, value, mask, table, adjust)
        # Pallas is slow to import.
        run = getattr(import_module(f"orpo_exp.kernels.{kernel}"), f"{kernel}_attention")
        return run(query, key, value, mask, adjust.limit if isinstance(adjust, SoftCap) else None)

    if mesh.empty or mesh.size == 1:
        return attend(query, key, value, mask, table)
    # A single key head serves every query head, so it can be copied while they are split.
    shared = key.shape[2] == 1
    rows, heads = partition(
        mesh, ("rows", "heads"), (len(key), (query if shared else key).shape[2])
    )
    queries = PartitionSpec(rows, None, heads)
    keys = PartitionSpec(rows, None, None if shared else heads)
    by_row = jax.tree.map(lambda x: PartitionSpec(rows) if x.ndim else PartitionSpec(), mask)
    specs = (queries, keys, keys, by_row, PartitionSpec(None, heads))
    split = jax.shard_map(attend, in_specs=specs, out_specs=queries, check_vma=False)
    # Newer JAX can't add a parameter's gradient in place from inside this, but can a copy's.
    return split(query, key, value, mask, jax.tree.map(jnp.copy, table))
