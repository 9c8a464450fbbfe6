"""What a family says about a checkpoint: its architecture, and its weights' names."""

from dataclasses import dataclass
from typing import NamedTuple

from orpo_exp.ops.rope import Rope


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    width: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    mlp_width: int
    max_positions: int
    activation: str
    gated_mlp: bool
    rms_norm: bool  # Otherwise layer norm, which also centres and has a bias.
    norm_epsilon: float
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool
    rope: Rope | None  # None: positions have learned embeddings.
    window: int | None = None
    scale_by_head_size: bool = True
    scale_by_depth: bool = False


class Weight(NamedTuple):
    """One tensor of a Hugging Face checkpoint, and the parameters of ours that it holds.

    A `{}` in `theirs` stands for the layer. Several `ours` lie side by side along the output axis.
    Our kernels are [out, in]; `transposed` says that theirs is [in, out].
    """

    theirs: str
    ours: tuple[str, ...]
    transposed: bool = False


def module_weights(theirs: str, *ours: str, transposed: bool = False) -> list[Weight]:
    """The weight and the bias of a module. Entries that a model has no parameter for go unused."""
    return [
        Weight(f"{theirs}.weight", tuple(f"{name}.weight" for name in ours), transposed),
        Weight(f"{theirs}.bias", tuple(f"{name}.bias" for name in ours)),
    ]
