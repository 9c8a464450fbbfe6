"""Rounds tuned weights to bfloat16 without undoing their training."""

import jax.numpy as jnp
import numpy as np

_SEED = np.uint32(0x9E3779B9)
_BLOCK = 1 << 20


def cast_tuned(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """To bfloat16, a value goes up with a chance equal to how far it lies towards the next one.

    Training moves most weights by less than half of bfloat16's step, so the nearest value would be
    the one that they started from. The chance comes from a hash of the value's own bits, so the
    result is the same on every mesh. A value that bfloat16 holds exactly stays as it is.
    """
    if dtype != jnp.bfloat16 or values.dtype != np.float32:
        return np.asarray(values, dtype, order="C")
    bits = np.ascontiguousarray(values).reshape(-1).view(np.uint32)
    rounded = np.empty(len(bits), np.uint16)
    for start in range(0, len(bits), _BLOCK):
        block = bits[start : start + _BLOCK]
        rounded[start : start + _BLOCK] = (block + (_mixed(block) >> 16)) >> 16
    return rounded.view(jnp.bfloat16).reshape(values.shape)


def _mixed(bits: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser."""
    mixed = bits ^ _SEED
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return mixed ^ (mixed >> 16)
