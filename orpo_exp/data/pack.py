"""The packed layout: many pairs in a row, and each prompt once.

A pair is a trunk (its prompt without the last token) and two branches that each begin with that
last token, so every position has exactly one target:

    token          p0  p1 | p2  c0  c1 | p2  r0 | next pair ...
    position        0   1 |  2   3   4 |  2   3 |  0 ...
    target         p1  p2 | c0  c1 eos | r0 eos |
    visible_until   7   7 |  5   5   5 |  7   7 |
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orpo_exp.batch import CHOSEN, NO_SLOT, PARTS, PROMPT, REJECTED, Example, PackedRows, TokenRows

ALIGN = 64
_OVERHEAD = 96  # What one more microbatch costs, in slots: it reads every weight again.


class Microbatch(NamedTuple):
    length: int
    rows: list[list[int]]  # For each device, the indices of its pairs.


def slots_needed(example: Example) -> int:
    return sum(map(len, example)) - 1


def round_up(size: int, unit: int = ALIGN) -> int:
    return -(-size // unit) * unit


def row_lengths(limit: int, longest: int, steps: int = 4) -> list[int]:
    """The few lengths that rows may have: `steps` up to `limit`, then some for longer pairs."""
    lengths = {min(round_up(limit * (step + 1) // steps), limit) for step in range(steps)} - {0}
    while max(lengths) < longest:
        lengths.add(min(round_up(max(lengths) * 3 // 2 + 1), round_up(longest)))
    return sorted(lengths)


def plan_rows(
    sizes: Sequence[int], lengths: Sequence[int], limit: int, devices: int
) -> list[Microbatch]:
    """Share pairs of the given sizes among microbatches, leaving few slots empty.

    A row is longer than `limit` only to hold a pair that is. The plan depends on nothing but the
    arguments, so every host derives the same one.
    """
    left = sorted(range(len(sizes)), key=lambda pair: -sizes[pair])
    usual = [length for length in lengths if length <= limit]
    plan = []
    while left:
        fitting = [length for length in lengths if length >= sizes[left[0]]]
        options = []
        for length in [length for length in fitting if length <= limit] or fitting[:1]:
            rows, rest = _fill_rows(sizes, left, length, devices)
            cost = length + _least_cost(sum(sizes[pair] for pair in rest) / devices, usual)
            options.append((cost, -length, rows, rest))
        _, negated_length, rows, left = min(options)
        plan.append(Microbatch(-negated_length, rows))
    return plan


def _least_cost(slots: float, lengths: list[int]) -> float:
    """What that many slots would cost if they packed perfectly."""
    full, tail = divmod(slots, lengths[-1])
    last = min(length for length in lengths if length >= tail) + _OVERHEAD if tail else 0
    return full * (lengths[-1] + _OVERHEAD) + last


def _fill_rows(
    sizes: Sequence[int], left: list[int], length: int, devices: int
) -> tuple[list[list[int]], list[int]]:
    rows = []
    for _ in range(devices):
        # The longest pair is the hardest to place, so it goes first.
        row = left[:1] + _best_subset(sizes, left[1:], length - sizes[left[0]]) if left else []
        rows.append(row)
        taken = set(row)
        left = [pair for pair in left if pair not in taken]
    return rows, left


def _best_subset(sizes: Sequence[int], pairs: list[int], room: int) -> list[int]:
    """The pairs that fill `room` best. Bit n of `sums[k]` means some of the first k sum to n."""
    sums, within_room = [1], (2 << room) - 1
    for pair in pairs:
        if sums[-1] >> room:
            break
        sums.append((sums[-1] | sums[-1] << sizes[pair]) & within_room)
    total, subset = sums[-1].bit_length() - 1, []
    for k in reversed(range(len(sums) - 1)):
        if not sums[k] >> total & 1:
            subset.append(pairs[k])
            total -= sizes[pairs[k]]
    return subset


def pack(examples: Sequence[Example], microbatch: Microbatch, score_prompt: bool) -> PackedRows:
    """Lay out one microbatch. A filler slot sees only itself and joins no sum."""
    shape = (len(microbatch.rows), microbatch.length)
    tokens, positions, targets = (np.zeros(shape, np.int32) for _ in range(3))
    slots = np.full(shape, NO_SLOT, np.int32)
    visible_until = np.tile(np.arange(1, microbatch.length + 1, dtype=np.int32), (shape[0], 1))
    for row, pairs in enumerate(microbatch.rows):
        at = 0
        for place, pair in enumerate(pairs):
            prompt, chosen, rejected = examples[pair]
            pair_end = at + slots_needed(examples[pair])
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
                if part != PROMPT or score_prompt:
                    slots[span] = place * PARTS + part
    return PackedRows(TokenRows(tokens, positions, visible_until), targets, slots)
