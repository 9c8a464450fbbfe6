"""The blocks that families share.

Parameters are float32 and carry their logical axes; computation follows the input's type. A block
holds the parameters of every layer, stacked along a first axis that the decoder's scan removes.

Activations are [rows * length, width]. With a separate row axis, XLA on a CPU transposes each
gradient in memory before it multiplies, which slows the step by a fifth.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from orpo_exp.mesh import constrain
from orpo_exp.models.spec import DecoderSpec
from orpo_exp.ops.attention import TiledMask, attention
from orpo_exp.ops.matmul import matmul
from orpo_exp.ops.rope import rotate

MATMUL_RESULT = "matmul_result"  # For rematerialisation policies.

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}

Dim = tuple[str | None, int]  # A logical axis and its size.
Rotation = tuple[jax.Array, jax.Array] | None


def parameter(*dims: Dim, decays: bool = True) -> nnx.Param:
    """A placeholder: the values always come from a checkpoint."""
    axes, shape = zip(*dims, strict=True)
    return nnx.Param(jnp.zeros(shape, jnp.float32), axes=axes, decays=decays)


class Embedding(nnx.Module):
    def __init__(self, entries: Dim, width: int) -> None:
        self.weight = parameter(entries, ("embed", width))

    def __call__(self, ids: jax.Array) -> jax.Array:
        return self.weight[...][ids]


class Linear(nnx.Module):
    def __init__(self, layers: int, inputs: Dim, outputs: Dim, bias: bool) -> None:
        self.weight = parameter((None, layers), outputs, inputs)
        self.bias = parameter((None, layers), outputs, decays=False) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = matmul("ti,oi->to", x, self.weight[...], x.dtype)
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        return checkpoint_name(y, MATMUL_RESULT)


class Norm(nnx.Module):
    def __init__(self, spec: DecoderSpec, *stack: Dim) -> None:
        self.epsilon = spec.norm_epsilon
        self.weight = parameter(*stack, (None, spec.width), decays=False)
        self.bias = None if spec.rms_norm else parameter(*stack, (None, spec.width), decays=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(axis=-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.epsilon)
        y *= self.weight[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


class SelfAttention(nnx.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        self.head_size = spec.head_size
        embed = ("embed", spec.width)
        heads = ("heads", spec.heads * spec.head_size)
        key_heads = ("heads", spec.key_heads * spec.head_size)
        self.query = Linear(spec.layers, embed, heads, spec.attention_bias)
        self.key = Linear(spec.layers, embed, key_heads, spec.attention_bias)
        self.value = Linear(spec.layers, embed, key_heads, spec.attention_bias)
        self.out = Linear(spec.layers, heads, embed, spec.attention_bias)

    def __call__(
        self, x: jax.Array, mask: TiledMask, rotation: Rotation, scale: jax.Array
    ) -> jax.Array:
        def split_heads(y: jax.Array) -> jax.Array:
            y = y.reshape(mask.rows, len(x) // mask.rows, -1, self.head_size)
            return constrain(y, "rows", None, "heads", None)

        query, key, value = (split_heads(f(x)) for f in (self.query, self.key, self.value))
        if rotation is not None:
            query, key = rotate(query, *rotation), rotate(key, *rotation)
        mixed = attention((query * scale).astype(x.dtype), key, value, mask)
        return self.out(mixed.reshape(len(x), -1))


class Mlp(nnx.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        self.activation = spec.activation
        embed, mlp = ("embed", spec.width), ("mlp", spec.mlp_width)
        self.gate = Linear(spec.layers, embed, mlp, spec.mlp_bias) if spec.gated_mlp else None
        self.up = Linear(spec.layers, embed, mlp, spec.mlp_bias)
        self.down = Linear(spec.layers, mlp, embed, spec.mlp_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        activate = ACTIVATIONS[self.activation]
        inner = activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x)
        return self.down(constrain(inner, "rows", "mlp"))


class Block(nnx.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        self.attention_norm = Norm(spec, (None, spec.layers))
        self.attention = SelfAttention(spec)
        self.mlp_norm = Norm(spec, (None, spec.layers))
        self.mlp = Mlp(spec)

    def __call__(
        self, x: jax.Array, mask: TiledMask, rotation: Rotation, scale: jax.Array
    ) -> jax.Array:
        """`x` is [rows * length, width]."""
        x = constrain(x, "rows", None)
        x += self.attention(self.attention_norm(x), mask, rotation, scale)
        return x + self.mlp(self.mlp_norm(x))
