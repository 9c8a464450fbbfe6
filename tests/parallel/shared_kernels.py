"""Prints how far each fused kernel, interpreted on a shared row, is from plain attention."""

import json
from functools import partial
from importlib import import_module
from unittest.mock import patch

import jax
import jax.numpy as jnp

from orpo_exp.kernels.attention import attention, plain_attention
from orpo_exp.parallel.mesh import make_mesh
from tests.kernels.test_kernels import normal, packed_mask


def with_gradients(function, *inputs):
    value, backward = jax.vjp(function, *inputs)
    return value, *backward(jnp.cos(jnp.arange(value.size)).reshape(value.shape))


if __name__ == "__main__":
    mask, gaps = packed_mask(256, 30, window=40), {}
    inputs = normal(*((2, 256, heads, 128) for heads in (4, 1, 1)), scale=0.4)
    expected = jax.jit(partial(with_gradients, partial(plain_attention, mask=mask)))(*inputs)
    for name in ("splash", "triton"):
        module, function = import_module(f"orpo_exp.kernels.{name}"), f"{name}_attention"
        ours = partial(attention, mask=mask, is_causal=True, fused=True)
        with (
            jax.set_mesh(make_mesh(sequence=2)),
            patch("orpo_exp.kernels.attention.pick_kernel", return_value=name),
            patch.object(module, function, partial(getattr(module, function), interpret=True)),
        ):
            found = jax.jit(partial(with_gradients, ours))(*inputs)
        both = zip(jax.device_get(found), jax.device_get(expected), strict=True)
        gaps[name] = max(float(abs(a - b).max()) for a, b in both)
    print(json.dumps(gaps))
