"""Answers prompts, greedily or by sampling.

Prompts of like length share a set of slots. A prompt is read once for all its samples, and a slot
takes the next answer as soon as its own has finished.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from orpo_exp.config.settings import GenerateSettings
from orpo_exp.inference.slots import NONE, Context, Rules, SlotPrograms, Slots
from orpo_exp.models.architecture import Architecture
from orpo_exp.parallel.mesh import row_count
from orpo_exp.parallel.programs import Programs
from orpo_exp.types import Weights

_CACHE_BYTES = 2 * 2**30  # On each device.
_SLOTS = 128  # For each device that has rows of its own.
_FEW = 8  # Up to so many answers, compiling more shapes would cost more than it saves.
DECODE_STEPS_PER_SYNC = 16
_LEAST_WIDTH = 32


class Request(NamedTuple):
    row: int
    prompt_ids: np.ndarray
    samples: Sequence[int] = (0,)


class Answer(NamedTuple):
    row: int
    sample: int
    ids: list[int]  # With its end token, unless it ran out of room.
    is_whole: bool = True


@dataclass(frozen=True)
class Generator:
    programs: Programs
    architecture: Architecture
    mesh: Mesh
    weights: Weights
    end_ids: Sequence[int]
    settings: GenerateSettings
    seed: int = 0

    def answers(self, requests: Sequence[Request], stream: bool = False) -> Iterator[Answer]:
        """As they finish. With `stream`, also each unfinished one after every token."""
        groups: dict[int, list[Request]] = {}
        is_few = sum(len(request.samples) for request in requests) <= _FEW
        for request in requests:
            if self._room(request) <= 0:
                yield from (Answer(request.row, sample, []) for sample in request.samples)
            elif request.samples:
                size = max(len(request.prompt_ids), self.settings.max_tokens, 128)
                groups.setdefault(0 if is_few else (size - 1).bit_length(), []).append(request)
        for _, group in sorted(groups.items()):
            yield from self._run(group, is_few, stream)

    def lower(self, count: int, width: int) -> Any:
        """The program that writes `count` answers to prompts of up to `width` tokens."""
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            blank = self._compiled.init_cache.eval_shape(count, width, self.settings.max_tokens)
            return self._compiled.decode.lower(self.weights, blank, self._rules(False))

    def _run(self, group: list[Request], is_few: bool, stream: bool) -> Iterator[Answer]:
        longest = max(len(request.prompt_ids) for request in group)
        width = prefill_width(longest) if is_few else -(-longest // _LEAST_WIDTH) * _LEAST_WIDTH
        count = self._slot_count(sum(len(request.samples) for request in group), width)
        slots: Slots = self._call("init_cache", count, width, self.settings.max_tokens)
        waiting, rules = self._prefill(group, width, is_few), self._rules(stream)
        holders: list[tuple[int, int] | None] = [None] * count
        while True:
            free = [slot for slot, holder in enumerate(holders) if holder is None]
            for slot, (read, place, request, sample) in zip(free, waiting, strict=False):
                holders[slot] = name = (request.row, sample)
                own = (np.array(name, np.uint32), self._room(request))
                slots = self._call("insert", slots, read, place, slot, *own)
            if not any(holders):
                return
            if len(holders) >= 2 * _FEW * self._rows and holders.count(None) >= 0.75 * len(holders):
                kept = np.argsort([holder is None for holder in holders])[: len(holders) // 4]
                slots, holders = (
                    self._call("compact", slots, kept),
                    [holders[slot] for slot in kept],
                )
            slots = self._call("decode", self.weights, slots, rules)
            room, written = jax.device_get(self._call("progress", slots.room, slots.answers))
            for slot, holder in enumerate(holders):
                if holder and (stream or not room[slot]):
                    yield Answer(
                        *holder, written[slot][written[slot] != NONE].tolist(), not room[slot]
                    )
                    holders[slot] = holder if room[slot] else None

    def _prefill(
        self, group: list[Request], most: int, is_few: bool
    ) -> Iterator[tuple[Context, int, Request, int]]:
        """For each answer: some prompts as the model has read them, and its own's place there."""
        group = sorted(group, key=lambda request: -len(request.prompt_ids))
        for start in range(0, len(group), self._rows):
            some = group[start : start + self._rows]
            width = min(most, prefill_width(len(some[0].prompt_ids)))
            tokens = np.zeros((self._rows, most if is_few else width), np.int32)
            lengths = np.ones(self._rows, np.int32)
            for place, (_, ids, _) in enumerate(some):
                tokens[place, : len(ids)], lengths[place] = ids, len(ids)
            read = self._call("prefill", self.weights, tokens, lengths)
            for place, request in enumerate(some):
                yield from ((read, place, request, sample) for sample in request.samples)

    def _slot_count(self, answers: int, width: int) -> int:
        if self.settings.batch_size or answers <= _FEW:
            return min(answers, self.settings.batch_size or answers)
        one = jax.tree.leaves(
            self._compiled.init_cache.eval_shape(1, width, self.settings.max_tokens)
        )
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in one) / self.mesh.shape["tensor"]
        waves = -(-answers // (self._rows * max(1, min(_SLOTS, int(_CACHE_BYTES / size)))))
        return self._rows * -(-answers // (self._rows * waves))  # So the last isn't mostly empty.

    def _room(self, request: Request) -> int:
        spec = self.architecture.spec
        taken = 1 if spec.encoder else len(request.prompt_ids)
        return min(self.settings.max_tokens, spec.max_positions - taken)

    def _rules(self, stream: bool) -> Rules:
        temperature = np.float32(self.settings.temperature) or None
        ends, steps = (
            np.array(self.end_ids, np.int32),
            np.int32(1 if stream else DECODE_STEPS_PER_SYNC),
        )
        return Rules(
            ends, np.uint32(self.seed), temperature, np.float32(self.settings.top_p), steps
        )

    @property
    def _rows(self) -> int:
        return row_count(self.mesh)

    @property
    def _compiled(self) -> SlotPrograms:
        return self.programs.get(SlotPrograms, self.architecture, self.mesh)

    def _call(self, program: str, *arguments: Any) -> Any:
        with jax.set_mesh(self.mesh):
            return getattr(self._compiled, program)(*arguments)


def prefill_width(length: int) -> int:
    """One of a few shapes that holds so many tokens."""
    return max(_LEAST_WIDTH, 2 ** (length - 1).bit_length())
