"""The one place that decides how precisely matrices are multiplied."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

MATMUL_RESULT = "matmul_result"  # For rematerialisation policies.


def matmul(spec: str, a: jax.Array, b: jax.Array, out: DTypeLike = jnp.float32) -> jax.Array:
    """An einsum in `a`'s type. Accelerators would round float32 inputs unless told not to."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b.astype(a.dtype), precision=precision, preferred_element_type=out)
