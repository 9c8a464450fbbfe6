"""Attention on a TPU: Pallas's splash kernel, given our mask as data. It skips empty blocks."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from orpo_exp.kernels.mask import Mask
from orpo_exp.kernels.tiled import ATTENTION_RESULT


def splash_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    soft_cap: float | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Self-attention on one device's rows. `interpret` runs the kernel on any machine."""
    length = query.shape[1]
    block = 512 if length >= 1024 else 128  # The kernel takes multiples of 128.
    spare = -length % block
    sizes = splash.BlockSizes(block, block, block, block, block, block, block, block)
    # A query that saw nothing would divide by zero, so the added ones see themselves.
    visible = jnp.pad(mask.visible(), ((0, 0), (0, spare), (0, spare)))
    visible |= jnp.eye(length + spare, dtype=bool)

    def one_row(row: int) -> jax.Array:
        kernel = splash.make_splash_mha_single_device(
            visible[row][None],
            block_sizes=sizes,
            attn_logits_soft_cap=soft_cap,
            residual_checkpoint_name=ATTENTION_RESULT,
            interpret=interpret,
        )
        # Under `jit` this flag would be traced, and the kernel branches on it.
        for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
            setattr(kernel, name, getattr(kernel, name)._replace(is_dynamic_mask=None))
        padding = ((0, 0), (0, spare), (0, 0))
        inputs = (jnp.pad(x[row].swapaxes(0, 1), padding) for x in (query, key, value))
        with jax.default_matmul_precision("highest" if query.dtype == jnp.float32 else "default"):
            return kernel(*inputs).swapaxes(0, 1)[:length]

    return jnp.stack([one_row(row) for row in range(len(query))])
