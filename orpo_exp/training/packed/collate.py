"""From pairs of token ids to the packed batch that `orpo_step` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct

from orpo_exp.training.layout import default_microbatch_tokens
from orpo_exp.training.packed.pack import pack, slots_needed
from orpo_exp.training.packed.row_plan import (
    Microbatch,
    Shape,
    plan_rows,
    plan_two_streams,
    round_up,
)
from orpo_exp.types import REFERENCE_KEYS, Array, Example, PackedRows, lengths_of

_SHORTER_ROWS = (8, 4, 2, 1)  # A row is `microbatch_tokens` long, divided by one of these.
_LEAST_CAPACITY = 8


class Stack(NamedTuple):
    """Microbatches of one shape. Only the first `used` are computed, so spare ones cost nothing."""

    rows: PackedRows  # Each array is [capacity, rows, length].
    used: Array  # []


class PackedBatch(struct.PyTreeNode):
    stacks: tuple[Stack, ...]
    counts: Array  # [3]: the step's pairs, their prompts' tokens, and their chosen answers'
    has_rejected: bool = struct.field(pytree_node=False)


def packed_batch(stacks: Sequence[Stack], lengths: np.ndarray) -> PackedBatch:
    """`lengths` is [pairs, 3]."""
    counts = np.array([len(lengths), *lengths[:, :2].sum(axis=0)], np.int32)
    return PackedBatch(tuple(stacks), counts, bool(lengths[:, 2].all()))


def stack(microbatches: Sequence[PackedRows], used: int) -> Stack:
    return Stack(jax.tree.map(lambda *x: np.stack(x), *microbatches), np.array(used, np.int32))


@dataclass(frozen=True)
class PackingCollator:
    """Packs dicts of `prompt_ids`, `chosen_ids` and `rejected_ids`, with each prompt once.

    A batch has a stack for each of a few row lengths, so batches of any lengths have the same
    shapes, and `jax.jit` compiles again only for a pair longer than `microbatch_tokens`.
    """

    microbatch_tokens: int | None = None
    is_encoder_decoder: bool = False

    def __post_init__(self) -> None:
        if self.microbatch_tokens is not None and self.microbatch_tokens < 1:
            raise ValueError("microbatch_tokens must be 1 or more.")

    def __call__(self, features: Sequence[Mapping[str, Any]]) -> PackedBatch:
        examples, reference = _read(features)
        lengths, devices = lengths_of(examples), jax.device_count()
        shapes, plan = self._plan(slots_needed(lengths, self.is_encoder_decoder), devices)
        # Every row holds a pair, so this many always suffice. A short last batch has as many.
        capacity = max(_LEAST_CAPACITY, 1 << (-(-len(examples) // devices) - 1).bit_length())
        stacks = []
        for shape in shapes:
            own = [microbatch for microbatch in plan if microbatch.shape == shape]
            *filled, spare = (
                pack(examples, microbatch, self.is_encoder_decoder, reference)
                for microbatch in (*own, Microbatch(shape, [[]] * devices))
            )
            stacks.append(stack(filled + [spare] * (capacity - len(own)), len(own)))
        return packed_batch(stacks, lengths)

    def _plan(self, sizes: np.ndarray, devices: int) -> tuple[list[Shape], list[Microbatch]]:
        limit = self.microbatch_tokens or default_microbatch_tokens(jax.default_backend())
        limit = round_up(limit / (1 + self.is_encoder_decoder))
        lengths = sorted({round_up(limit / part) for part in _SHORTER_ROWS})
        while lengths[-1] < sizes.max():
            lengths += [round_up(1.5 * lengths[-1]), 2 * lengths[-1]]
        if self.is_encoder_decoder:
            shapes = [Shape(length, length) for length in dict.fromkeys(lengths)]
            return shapes, plan_two_streams(sizes, shapes, devices)
        shapes = [Shape(length) for length in dict.fromkeys(lengths)]
        return shapes, plan_rows(sizes.tolist(), lengths, limit, devices)


def _read(features: Sequence[Mapping[str, Any]]) -> tuple[list[Example], np.ndarray | None]:
    if isinstance(features, Mapping) or not len(features):
        raise ValueError("PackingCollator takes a list with a dict for each pair, and one or more.")
    examples = []
    for place, feature in enumerate(features):
        parts = []
        for key in Example._fields:
            ids = np.asarray([] if feature.get(key) is None else feature[key])
            is_ids = ids.ndim == 1 and ids.dtype.kind in "iu" and ids.size and ids.min() >= 0
            if not is_ids and (ids.size or key != "rejected_ids"):
                raise ValueError(
                    f"Feature {place} needs {key}: a list of one or more token ids, with no "
                    f"padding. Its keys are: {', '.join(feature)}."
                )
            parts.append(ids.astype(np.int32))
        examples.append(Example(*parts))
    if not all(key in feature for feature in features for key in REFERENCE_KEYS):
        return examples, None
    return examples, np.array([[f[key] for key in REFERENCE_KEYS] for f in features], np.float32)
