"""The packed layout: many pairs in a row, and each prompt once.

A pair is a trunk (its prompt without the last token) and two branches that each begin with that
last token, so every position has exactly one target:

    token          p0  p1 | p2  c0  c1 | p2  r0 | next pair ...
    position        0   1 |  2   3   4 |  2   3 |  0 ...
    target         p1  p2 | c0  c1 eos | r0 eos |
    visible_until   7   7 |  5   5   5 |  7   7 |

An encoder-decoder has no trunk. Its branches begin with the decoder's start token, and its prompts
lie in a second row, for the encoder.
"""

from collections.abc import Sequence

import numpy as np

from orpo_exp.training.packed.row_plan import Microbatch
from orpo_exp.types import (
    CHOSEN,
    NO_SLOT,
    PARTS,
    PROMPT,
    REJECTED,
    Example,
    PackedRows,
    Prompts,
    TokenRows,
)


def slots_needed(lengths: np.ndarray, has_encoder: bool) -> np.ndarray:
    """[pairs, 3] to [pairs], or to [pairs, 2] with an encoder's slots beside the decoder's."""
    answers = lengths[:, 1] + lengths[:, 2]
    if has_encoder:
        return np.stack([answers, lengths[:, 0]], axis=1)
    return answers + lengths[:, 0] - 1


def pack(
    examples: Sequence[Example],
    microbatch: Microbatch,
    has_encoder: bool = False,
    reference: np.ndarray | None = None,
) -> PackedRows:
    """Lay out one microbatch. A filler slot sees only itself and joins no sum.

    `reference` is [examples, 2].
    """
    shape = (len(microbatch.rows), microbatch.shape.length)
    tokens, positions, targets = (np.zeros(shape, np.int32) for _ in range(3))
    slots = np.full(shape, NO_SLOT, np.int32)
    visible_until = np.tile(np.arange(1, shape[1] + 1, dtype=np.int32), (shape[0], 1))
    for row, pairs in enumerate(microbatch.rows):
        at = 0
        for place, pair in enumerate(pairs):
            prompt, chosen, rejected = examples[pair]
            if has_encoder:
                prompt = np.zeros(1, np.int32)  # Scoring puts the model's start token here.
            pair_end = at + len(prompt) - 1 + len(chosen) + len(rejected)
            for part, ids, first_position in (
                (PROMPT, prompt, 0),
                (CHOSEN, np.concatenate([prompt[-1:], chosen]), len(prompt) - 1),
                (REJECTED, np.concatenate([prompt[-1:], rejected]), len(prompt) - 1),
            ):
                span = np.s_[row, at : at + len(ids) - 1]
                at += len(ids) - 1
                tokens[span], targets[span] = ids[:-1], ids[1:]
                positions[span] = first_position + np.arange(len(ids) - 1)
                visible_until[span] = pair_end if part == PROMPT else at
                slots[span] = place * PARTS + part
    prompts = _pack_prompts(examples, microbatch) if has_encoder else None
    known = None if reference is None else _pack_reference(reference, microbatch)
    return PackedRows(TokenRows(tokens, positions, visible_until, prompts), targets, slots, known)


def _pack_prompts(examples: Sequence[Example], microbatch: Microbatch) -> Prompts:
    """No query sees a filler slot: both its spans are empty."""
    arrays = np.zeros((6, len(microbatch.rows), microbatch.shape.prompt_length), np.int32)
    for row, pairs in enumerate(microbatch.rows):
        at = read_at = 0
        for prompt, chosen, rejected in (examples[pair] for pair in pairs):
            end, read_end = at + len(prompt), read_at + len(chosen) + len(rejected)
            values = (prompt, np.arange(len(prompt)), at, end, read_at, read_end)
            arrays[:, row, at:end] = np.broadcast_arrays(*values)
            at, read_at = end, read_end
    return Prompts(arrays[0], arrays[1], (arrays[2], arrays[3]), (arrays[4], arrays[5]))


def _pack_reference(reference: np.ndarray, microbatch: Microbatch) -> np.ndarray:
    """[examples, 2] to [rows, length, 2], by each pair's place in its row."""
    packed = np.zeros((len(microbatch.rows), microbatch.shape.length, 2), np.float32)
    for row, pairs in zip(packed, microbatch.rows, strict=True):
        row[: len(pairs)] = reference[pairs]
    return packed
