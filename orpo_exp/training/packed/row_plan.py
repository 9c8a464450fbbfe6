"""Which pairs share a row. A plan depends only on its arguments, so every host derives the same."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

ALIGN = 32
_OVERHEAD = 64  # What one more microbatch costs, in slots: it reads every weight again.
_SEARCHED = 2048  # Beyond this many pairs times devices, a search would hold the step up.


class Shape(NamedTuple):
    """Of a row. Each shape costs a compile."""

    length: int
    prompt_length: int = 0  # An encoder's slots, beside the decoder's `length`.


class Microbatch(NamedTuple):
    shape: Shape
    rows: list[list[int]]  # For each device, the indices of its pairs.


def round_up(size: float, unit: int = ALIGN) -> int:
    return int(-(-size // unit) * unit)


def row_lengths(sizes: np.ndarray, batch: int, devices: int, limit: int, count: int) -> list[int]:
    """Up to `count` lengths that suit random batches of such pairs, then some for longer pairs."""
    draws = (max(4, min(256, 2**16 // batch)), batch)
    drawn = np.random.RandomState(0).choice(np.minimum(sizes, limit), draws)
    share = drawn.sum(axis=1) / devices
    balanced = np.maximum(share / np.ceil(share / limit), drawn.max(axis=1))
    usual = np.quantile(balanced, np.linspace(0.1, 1, count)[:-1])
    lengths = {limit}
    for length in map(round_up, usual[::-1]):
        if length <= min(lengths) - _OVERHEAD:  # One that saves less isn't worth its compile.
            lengths.add(length)
    while max(lengths) < sizes.max():
        lengths.add(min(round_up(max(lengths) * 1.5), round_up(sizes.max())))
    return sorted(lengths)


def plan_rows(
    sizes: Sequence[int], lengths: Sequence[int], limit: int, devices: int
) -> list[Microbatch]:
    """Share pairs of the given sizes among microbatches, leaving few slots empty.

    A row is longer than `limit` only to hold a pair that is.
    """

    def choices(left: tuple[int, ...]) -> list[int]:
        fitting = [length for length in lengths if length >= sizes[left[0]]]
        return [length for length in fitting if length <= limit] or fitting[:1]

    @cache
    def search(left: tuple[int, ...]) -> tuple[int, list[Microbatch]]:
        options = []
        for length in choices(left) if left else ():
            rows, rest = _fill_rows(sizes, left, length, devices)
            cost, later = search(rest)
            options.append((cost + length + _OVERHEAD, [Microbatch(Shape(length), rows), *later]))
        return min(options, default=(0, []))

    plan: list[Microbatch] = []
    left = tuple(sorted(range(len(sizes)), key=lambda pair: -sizes[pair]))
    while left:
        share = sum(sizes[pair] for pair in left) / devices
        if share <= 3 * limit and len(left) * devices <= _SEARCHED:
            return plan + search(left)[1]
        length = next((n for n in choices(left) if n >= 1.02 * share), choices(left)[-1])
        rows, left = _fill_rows(sizes, left, length, devices)
        plan.append(Microbatch(Shape(length), rows))
    return plan


def _fill_rows(
    sizes: Sequence[int], left: tuple[int, ...], length: int, devices: int
) -> tuple[list[list[int]], tuple[int, ...]]:
    rows = []
    for _ in range(devices):
        # The longest pair is the hardest to place, so it goes first.
        row = [left[0], *_best_subset(sizes, left[1:], length - sizes[left[0]])] if left else []
        rows.append(row)
        taken = set(row)
        left = tuple(pair for pair in left if pair not in taken)
    return rows, left


def _best_subset(sizes: Sequence[int], pairs: Sequence[int], room: int) -> list[int]:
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


def two_stream_shapes(sizes: np.ndarray, limit: int, count: int) -> list[Shape]:
    """For an encoder-decoder. `sizes` is [pairs, 2]: both answers' tokens, then the prompt's."""
    largest = np.maximum(limit * sizes.sum(axis=0) / sizes.sum(), sizes.max(axis=0))
    parts = range(1, count + 1)
    return sorted({Shape(*(round_up(n * part / count) for n in largest)) for part in parts})


def plan_two_streams(sizes: np.ndarray, shapes: Sequence[Shape], devices: int) -> list[Microbatch]:
    """Each pair takes the first row that has room in both streams, the largest pairs first."""
    rows: list[list[int]] = [[] for _ in sizes]
    used = np.zeros_like(sizes)
    for pair in np.argsort(-(sizes / shapes[-1]).max(axis=1), kind="stable").tolist():
        row = (used + sizes[pair] <= shapes[-1]).all(axis=1).argmax()
        rows[row].append(pair)
        used[row] += sizes[pair]
    plan = []
    for first in range(0, np.count_nonzero(used[:, 0]), devices):
        group, most = rows[first : first + devices], used[first : first + devices].max(axis=0)
        shape = next(shape for shape in shapes if (most <= shape).all())
        plan.append(Microbatch(shape, group + [[]] * (devices - len(group))))
    return plan
