"""A decoder-only transformer over packed rows."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from orpo_exp.batch import Params, TokenRows
from orpo_exp.mesh import constrain
from orpo_exp.models.layers import MATMUL_RESULT, Block, Embedding, Norm
from orpo_exp.models.spec import DecoderSpec
from orpo_exp.ops.attention import ATTENTION_RESULT, causal_mask, tile_mask
from orpo_exp.ops.matmul import matmul
from orpo_exp.ops.rope import rotation

# What a layer keeps for the backward pass. It recomputes the rest.
REMAT_POLICIES = {
    "none": jax.checkpoint_policies.everything_saveable,
    "light": jax.checkpoint_policies.save_only_these_names(MATMUL_RESULT, ATTENTION_RESULT),
    "full": jax.checkpoint_policies.nothing_saveable,
}


@dataclass(frozen=True)
class Architecture:
    """All of a model but its weights. It is hashable, so jitted functions can close over it."""

    spec: DecoderSpec
    dtype: str = "float32"
    remat: str = "light"

    def bind(self, params: Params) -> "Decoder":
        return nnx.merge(_abstract(self)[0], params)

    def parameters(self) -> dict[str, Any]:
        """Each parameter by its dotted name, with `shape`, `axes` and `decays` but no value."""
        flat = nnx.to_flat_state(_abstract(self)[1])
        return {".".join(map(str, path)): variable for path, variable in flat}


@cache
def _abstract(architecture: Architecture) -> tuple[Any, Any]:
    return nnx.split(nnx.eval_shape(lambda: Decoder(architecture)))


class Decoder(nnx.Module):
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        spec = architecture.spec
        vocab = ("vocab", spec.vocab_size)
        self.tokens = Embedding(vocab, spec.width)
        self.positions = None if spec.rope else Embedding((None, spec.max_positions), spec.width)
        self.blocks = Block(spec)
        self.final_norm = Norm(spec)
        self.head = None if spec.tied_head else Embedding(vocab, spec.width)

    def __call__(self, inputs: TokenRows) -> jax.Array:
        """The final hidden states, [rows, length, width]."""
        spec = self.architecture.spec
        x = self.tokens(jnp.asarray(inputs.tokens))
        if self.positions is not None:
            x += self.positions(jnp.asarray(inputs.positions))
        x = constrain(x.reshape(-1, spec.width).astype(self.architecture.dtype), "rows", None)
        mask = tile_mask(causal_mask(inputs.visible_until, inputs.positions, spec.window))
        angles = rotation(spec.rope, inputs.positions) if spec.rope else None

        def layer(x: jax.Array, block_and_scale: tuple[Block, jax.Array]) -> tuple[jax.Array, None]:
            block, scale = block_and_scale
            return block(x, mask, angles, scale), None

        policy = REMAT_POLICIES[self.architecture.remat]
        body = jax.checkpoint(layer, policy=policy, prevent_cse=False)
        x, _ = jax.lax.scan(body, x, (self.blocks, _attention_scales(spec)))
        return self.final_norm(x).reshape(*inputs.tokens.shape, spec.width)

    @property
    def head_weight(self) -> jax.Array:
        """[vocabulary, width]"""
        return (self.tokens if self.head is None else self.head).weight[...]

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[rows, length, vocabulary], in float32."""
        return matmul("rte,ve->rtv", hidden, self.head_weight)


def _attention_scales(spec: DecoderSpec) -> jax.Array:
    """[layers]"""
    depth = np.arange(1, spec.layers + 1) if spec.scale_by_depth else np.ones(spec.layers)
    return jnp.asarray((spec.head_size**-0.5 if spec.scale_by_head_size else 1) / depth)
