"""The block that a family composes of a mixer and a feed-forward layer."""

from typing import Any, NamedTuple

import jax
from flax import nnx

from orpo_exp.models.attention import CrossAttention, Memory, View
from orpo_exp.models.experts import Routed
from orpo_exp.models.layers import Norm, parameter
from orpo_exp.models.spec import ModelSpec
from orpo_exp.parallel.mesh import constrain


class Trace(NamedTuple):
    """What a layer gives beside its output. For a stack, each array has the layers in front."""

    entries: Any  # What its mixer must keep of these tokens, for generation.
    experts: jax.Array | None  # [rows * length, active experts]


class Block(nnx.Module):
    def __init__(self, spec: ModelSpec, layers: int, reads_encoder: bool = False) -> None:
        def norm(is_there: bool) -> Norm | None:
            return Norm(spec, layers) if is_there else None

        self.spec = spec
        self.attention_norm = norm(spec.attention_norm)
        self.attention = spec.mixer(spec, layers)
        self.attention_output_norm = norm(spec.output_norms)
        self.cross_norm = norm(reads_encoder)
        self.cross_attention = CrossAttention(spec, layers) if reads_encoder else None
        self.mlp_norm = norm(spec.mlp_norm and not spec.shared_norm)
        self.mlp = spec.feed_forward(spec, layers)
        self.mlp_output_norm = norm(spec.output_norms)
        self.scale = (
            parameter((None, layers), (None, 1), decays=False) if spec.layer_scale else None
        )

    def __call__(
        self, x: jax.Array, view: View, scale: jax.Array, memory: Memory | None, past: Any
    ) -> tuple[jax.Array, Trace]:
        """One layer. `x` is [rows * length, width]."""
        spec, x = self.spec, constrain(x, "tokens", None)
        normed = _through(self.attention_norm, x)
        attended, entries = self.attention(normed, view, scale, past)
        y = x + _through(self.attention_output_norm, attended) * spec.residual_scale
        if self.cross_attention is not None and memory is not None:
            y += self.cross_attention(_through(self.cross_norm, y), memory)
        if not spec.shared_norm:
            normed = _through(self.mlp_norm, x if spec.parallel else y)
        found = self.mlp(normed)
        added, experts = found if isinstance(found, Routed) else (found, None)
        y += _through(self.mlp_output_norm, added) * spec.residual_scale
        if self.scale is not None:
            y *= jax.lax.stop_gradient(self.scale[...]).astype(y.dtype)
        return constrain(y, "tokens", None), Trace(entries, experts)


def _through(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)
