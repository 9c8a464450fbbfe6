"""The array types that pass between the layers."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import jax

Array: TypeAlias = "jax.Array | np.ndarray"
Metrics: TypeAlias = "dict[str, jax.Array]"
Params: TypeAlias = dict[str, Any]

# Each pair of a packed row has three sums. A token's slot is `pair * PARTS + part`.
PROMPT, CHOSEN, REJECTED = 0, 1, 2
PARTS = 3
NO_SLOT = -1


class Example(NamedTuple):
    """One pair as token ids. `rejected_ids` is empty for plain text."""

    prompt_ids: np.ndarray
    chosen_ids: np.ndarray
    rejected_ids: np.ndarray


class Prompts(NamedTuple):
    """An encoder's input. A span is the [first, until) of the queries that see a token."""

    tokens: Array  # [rows, prompt length]
    positions: Array  # [rows, prompt length]
    own_span: tuple[Array, Array]  # Each [rows, prompt length], among the encoder's tokens.
    reader_span: tuple[Array, Array]  # The same, among the decoder's.


class TokenRows(NamedTuple):
    """A model's input. Query i sees key j of its row when `j <= i < visible_until[j]`."""

    tokens: Array  # [rows, length]
    positions: Array  # [rows, length], each token's place in its own sequence
    visible_until: Array  # [rows, length]
    prompts: Prompts | None = None  # For an encoder-decoder.


class PackedRows(NamedTuple):
    """One microbatch: rows of many pairs, with each prompt once."""

    inputs: TokenRows
    targets: Array  # [rows, length], the token that each position predicts
    slots: Array  # [rows, length], the sum that the prediction joins, or NO_SLOT
    reference: "Array | None" = None  # [rows, length, 2], as in `Scores`, for a row's nth pair


class Scores(NamedTuple):
    """What the model made of some pairs. Both layouts produce this, and every loss reads it."""

    chosen_logps: Array  # [pairs], mean log-probability of the answer's tokens
    rejected_logps: Array  # [pairs]
    is_pair: Array  # [pairs], False for filler
    nll_sum: Array  # [], over the chosen sequences' tokens that are in scope
    correct: Array  # [], chosen-answer tokens that were the model's first guess
    lengths: Array  # [pairs, 2], the tokens in the chosen answer and in the rejected one
    reference: "Array | None" = None  # [pairs, 2], their summed log-probabilities at the start


class Totals(NamedTuple):
    """Counts over a whole step, so that each microbatch adds its exact share of every mean."""

    pairs: Array  # []
    nll_tokens: Array  # []
    chosen_tokens: Array  # []
