"""Attention: picks a kernel, and gives each device its own rows and heads to run it on."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from orpo_exp.kernels.mask import Adjust, Mask, SoftCap
from orpo_exp.kernels.tiled import tiled_attention
from orpo_exp.parallel.mesh import partition, platform


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    adjust: Adjust | None = None,
    table: jax.Array | None = None,
    is_causal: bool = False,
) -> jax.Array:
    """`query` is [rows, length, heads, d], already scaled. `key` and `value` may have fewer heads.

    `table`, [entries, heads], is for `adjust`. `is_causal` promises that the keys are the queries'
    own tokens, and that each sees itself.
    """
    mesh = jax.sharding.get_abstract_mesh()
    can_place = not mesh.empty or jax.device_count() == 1  # The compiler can't split a kernel.
    use_splash = platform() == "tpu" and can_place and is_causal and table is None

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, table: jax.Array | None
    ) -> jax.Array:
        if not use_splash:
            return tiled_attention(query, key, value, mask, table, adjust)
        from orpo_exp.kernels.splash import splash_attention  # Pallas is slow to import.

        soft_cap = adjust.limit if isinstance(adjust, SoftCap) else None
        return splash_attention(query, key, value, mask, soft_cap)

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
