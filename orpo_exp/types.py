"""The array types that pass between the layers. Shapes are written as jaxtyping writes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import jax
    from jaxtyping import Bool, Float, Int

Array: TypeAlias = "jax.Array | np.ndarray"
Metrics: TypeAlias = "dict[str, jax.Array]"
Params: TypeAlias = dict[str, Any]
Weights: TypeAlias = tuple[Params, Params]  # The trained ones, and with LoRA the frozen ones.

# Each pair of a packed row has three sums. A token's slot is `pair * PARTS + part`.
PROMPT, CHOSEN, REJECTED = 0, 1, 2
PARTS = 3
NO_SLOT = -1
REFERENCE_KEYS = ("ref_chosen_logps", "ref_rejected_logps")  # In a feature: sums over each answer.


class Example(NamedTuple):
    """One pair as token ids. `rejected_ids` is empty for plain text."""

    prompt_ids: np.ndarray
    chosen_ids: np.ndarray
    rejected_ids: np.ndarray


class Prompts(NamedTuple):
    """An encoder's input. A span is the [first, until) of the queries that see a token."""

    tokens: Int[Array, "rows prompt_length"]
    positions: Int[Array, "rows prompt_length"]
    own_span: tuple[Array, Array]  # Each [rows, prompt_length], among the encoder's tokens.
    reader_span: tuple[Array, Array]  # The same, among the decoder's.


class TokenRows(NamedTuple):
    """A model's input. Query i sees key j of its row when `j <= i < visible_until[j]`."""

    tokens: Int[Array, "rows length"]
    positions: Int[Array, "rows length"]  # Each token's place in its own sequence.
    visible_until: Int[Array, "rows length"]
    prompts: Prompts | None = None  # For an encoder-decoder.


class PackedRows(NamedTuple):
    """One microbatch: rows of many pairs, with each prompt once."""

    inputs: TokenRows
    targets: Int[Array, "rows length"]  # The token that each position predicts.
    slots: Int[Array, "rows length"]  # The sum that the prediction joins, or NO_SLOT.
    reference: Float[Array, "rows length 2"] | None = None  # As in `Scores`, by place in the row.


class Scores(NamedTuple):
    """What the model made of some pairs. Both layouts produce this, and every loss reads it."""

    chosen_logps: Float[Array, " pairs"]  # The mean log-probability of the answer's tokens.
    rejected_logps: Float[Array, " pairs"]
    is_pair: Bool[Array, " pairs"]  # False for filler.
    nll_sum: Float[Array, ""]  # Over the chosen sequences' tokens that are in scope.
    correct: Float[Array, ""]  # How many chosen-answer tokens were the model's first guess.
    lengths: Float[Array, "pairs 2"]  # The tokens in the chosen answer and in the rejected one.
    reference: Float[Array, "pairs 2"] | None = None  # Their summed log-probabilities at the start.
    loads: Float[Array, "layers experts"] | None = None  # The tokens that each expert took.


class Totals(NamedTuple):
    """Counts over a whole step, so that each microbatch adds its exact share of every mean."""

    pairs: Float[Array, ""]
    nll_tokens: Float[Array, ""]
    chosen_tokens: Float[Array, ""]


def lengths_of(examples: Sequence[Example]) -> Int[np.ndarray, "examples 3"]:
    return np.array([[len(ids) for ids in example] for example in examples])
