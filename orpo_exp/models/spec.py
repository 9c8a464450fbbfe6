"""What a family says about a checkpoint: its architecture, and its weights' names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax

from orpo_exp.errors import OrpoError
from orpo_exp.kernels.rope import Rope

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


@dataclass(frozen=True)
class EncoderSpec:
    """What an encoder-decoder has besides its decoder. Both stacks share every other size."""

    layers: int
    start_id: int  # The decoder's first input.
    buckets: int
    max_distance: int


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    width: int
    layers: int
    heads: int
    num_kv_heads: int
    head_size: int
    mlp_width: int
    max_positions: int
    activation: str
    # What a block is made of. Each is built from `(spec, layers)`, for a whole stack.
    mixer: Callable[..., Any]  # Across tokens, such as `SelfAttention`.
    feed_forward: Callable[..., Any]  # Within a token, such as `Mlp` or `GatedMlp`.
    rms_norm: bool  # Otherwise layer norm, which also centres and has a bias.
    norm_epsilon: float
    tied_head: bool
    query_scale: float
    query_key_value_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False

    # How tokens know their places. An encoder-decoder has its buckets instead.
    rope: Rope | None = None
    learned_positions: bool = False
    alibi: bool = False
    windows: tuple[int | None, ...] = ()  # One a layer, or none at all.

    scale_by_depth: bool = False
    head_norms: bool = False  # Of each head's queries and keys.
    parallel: bool = False  # Attention and the MLP both read the layer's input.
    shared_norm: bool = False  # And they read it through one norm.
    output_norms: bool = False  # Of what attention and the MLP add.
    norm_offset: float = 0.0  # Added to a norm's stored gain.
    embedding_scale: float = 1.0
    output_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    encoder: EncoderSpec | None = None


class Weight(NamedTuple):
    """One tensor of a Hugging Face checkpoint, and the parameters of ours that it holds.

    A `{}` in `theirs` stands for the layer. Several `ours` lie side by side along the output axis,
    taking turns `groups` times. Our kernels are [out, in]; `transposed` means theirs is [in, out].
    """

    theirs: str
    ours: tuple[str, ...]
    transposed: bool = False
    groups: int = 1


def module_weights(
    theirs: str, *ours: str, transposed: bool = False, groups: int = 1
) -> list[Weight]:
    """The weight and the bias of a module. Entries that a model has no parameter for go unused."""
    return [
        Weight(f"{theirs}.weight", tuple(f"{name}.weight" for name in ours), transposed, groups),
        Weight(f"{theirs}.bias", tuple(f"{name}.bias" for name in ours), False, groups),
    ]


QUERY_KEY_VALUE = tuple(f"blocks.attention.{name}" for name in ("query", "key", "value"))


def only(config: Mapping[str, Any], **implemented: Any) -> None:
    """Refuse an option that is set to anything but the value that we implement."""
    for option, value in implemented.items():
        if config.get(option) not in (None, value):
            raise unsupported(option, config[option])


def unsupported(option: str, value: Any) -> OrpoError:
    return OrpoError(f"the option {option}={value!r} is not supported")
