"""A decoder-only transformer over packed rows."""

import jax
import jax.numpy as jnp
from flax import nnx

from orpo_exp.kernels.mask import Alibi, Mask, SoftCap, causal_mask
from orpo_exp.kernels.matmul import matmul
from orpo_exp.kernels.rope import rotation
from orpo_exp.models.blocks import Block, Cache, KeysValues, Memory, View, run_stack
from orpo_exp.models.layers import Embedding, Norm
from orpo_exp.models.spec import ModelSpec
from orpo_exp.types import Array, Prompts, TokenRows


class Decoder(nnx.Module):
    def __init__(self, spec: ModelSpec, dtype: str, remat: str, fused: bool) -> None:
        self.spec, self.dtype, self.remat, self.fused = spec, dtype, remat, fused
        vocab, places = ("vocab", spec.vocab_size), (None, spec.max_positions)
        self.tokens = Embedding(vocab, spec.width)
        self.positions = Embedding(places, spec.width) if spec.learned_positions else None
        self.blocks = Block(spec, spec.layers, reads_encoder=spec.encoder is not None)
        self.final_norm = Norm(spec)
        self.head = None if spec.tied_head else Embedding(vocab, spec.width)

    def __call__(self, inputs: TokenRows) -> jax.Array:
        """The final hidden states, [rows, length, width]."""
        memory = self.encode(inputs.prompts, inputs.positions)
        return self.decode(inputs.tokens, causal_mask(inputs), memory)[0]

    def encode(self, prompts: Prompts | None, reader_positions: Array) -> Memory | None:
        """A decoder alone has its prompts among its own tokens."""
        return None

    def decode(
        self, tokens: Array, mask: Mask, memory: Memory | None, cache: Cache | None = None
    ) -> tuple[jax.Array, KeysValues | None]:
        spec = self.spec
        x = self.tokens(tokens).astype(jnp.float32) * spec.embedding_scale
        if self.positions is not None:
            x += self.positions(mask.query_positions)
        view = self.view(mask)
        x, entries = run_stack(self.blocks, x.astype(self.dtype), view, self.remat, memory, cache)
        return (self.final_norm(x) * spec.output_scale).reshape(*tokens.shape, -1), entries

    def view(self, mask: Mask) -> View:
        spec = self.spec
        if spec.alibi:
            return View(mask, None, Alibi(spec.query_scale), Alibi.slopes(spec.heads))
        angles = rotation(spec.rope, mask.query_positions) if spec.rope else None
        cap = SoftCap(spec.attention_cap) if spec.attention_cap else None
        return View(mask, angles, cap, fused=self.fused)

    def empty_cache(self, rows: int, length: int) -> Cache:
        spec = self.spec
        zeros = jnp.zeros(
            (spec.layers, rows, length, spec.num_kv_heads, spec.head_size), self.dtype
        )
        return Cache(KeysValues(zeros, zeros), jnp.int32(0))

    @property
    def head_weight(self) -> jax.Array:
        """[vocabulary, width]"""
        return (self.tokens if self.head is None else self.head).matrix()

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[rows, length, vocabulary], in float32."""
        logits = matmul("rte,ve->rtv", hidden, self.head_weight)
        return SoftCap(self.spec.logit_cap)(logits) if self.spec.logit_cap else logits
