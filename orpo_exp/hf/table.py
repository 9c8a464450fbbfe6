"""A family's name table with this model's sizes: how their tensors and ours map to each other."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from orpo_exp.errors import OrpoError
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.models.architecture import Architecture
from orpo_exp.models.family import Family
from orpo_exp.models.spec import Weight


class Entry(NamedTuple):
    weight: Weight
    numbers: tuple[int, ...]  # Of the layers in its stack. Empty for a tensor outside the stacks.
    shapes: list[tuple[int, ...]]  # Of each of our parts, in one layer.
    experts: int = 0  # These count as one matrix here, with each expert's outputs in turn.

    @property
    def layers(self) -> int:
        return len(self.numbers)

    def name(self, place: int = 0) -> str:
        """Of the tensor at this place in the stack."""
        return self.weight.theirs.format(*self.numbers[place : place + 1])

    def module(self, place: int = 0) -> str:
        return self.name(place).removesuffix(".weight")

    @property
    def their_shape(self) -> tuple[int, ...]:
        shape = (sum(shape[0] for shape in self.shapes), *self.shapes[0][1:])
        return shape[::-1] if self.weight.transposed else shape

    def runs(self, part: int, outputs: range) -> Iterator[tuple[slice, slice]]:
        """Where some outputs of one part lie: (among those outputs, in their tensor)."""
        turns = [shape[0] // self.weight.groups for shape in self.shapes]
        for group in range(self.weight.groups):
            start = max(outputs.start, group * turns[part])
            stop = min(outputs.stop, (group + 1) * turns[part])
            shift = group * (sum(turns) - turns[part]) + sum(turns[:part])
            if start < stop:
                ours = slice(start - outputs.start, stop - outputs.start)
                yield ours, slice(start + shift, stop + shift)

    def fuse(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Our parts, each [outputs, ...], in the order of their outputs."""
        if len(parts) == 1:
            return parts[0]
        grouped = [part.reshape(self.weight.groups, -1, *part.shape[1:]) for part in parts]
        return np.concatenate(grouped, axis=1).reshape(-1, *parts[0].shape[1:])


def spellings(family: Family, name: str) -> list[str]:
    """What files may call a tensor, the usual name first."""
    return [
        reduce(lambda name, change: name.replace(*change, 1), renames, name)
        for renames in (*family.spellings, ())
    ]


def file_forms(family: Family, entry: Entry, place: int) -> list[dict[str, tuple[int, ...]]]:
    """The ways in which files hold a tensor, the usual one first. Each lists its pieces' shapes."""
    names, shape = spellings(family, entry.name(place)), entry.their_shape
    if not entry.experts:
        return [{name: shape} for name in names]
    outputs, count = shape[0] // entry.experts, len(entry.shapes)
    parts = family.expert_names[:2] if count == 2 else family.expert_names[2:]
    apart: list[dict[str, tuple[int, ...]]] = [
        {
            f"{name.rpartition('.')[0]}.{expert}.{part}.weight": (outputs // count, shape[1])
            for expert in range(entry.experts)
            for part in parts
        }
        for name in names
        if parts
    ]
    shape = (entry.experts, outputs, shape[1])
    return apart + [{name: shape} for name in names]


def entries(folder: ModelFolder) -> list[Entry]:
    """The tensors that this model has. The embedding is the first."""
    parameters, found = Architecture(folder.spec).parameters(), []
    numbers = {stack.name: stack.layers for stack in folder.spec.stacks}
    for weight in folder.family.table(folder.spec):
        if (first := parameters.get(weight.ours[0])) is None:
            continue
        shapes, layers = [parameters[name].shape for name in weight.ours], tuple[int, ...]()
        if "{}" in weight.theirs:
            layers = numbers.get(weight.ours[0].partition(".")[0], tuple(range(first.shape[0])))
            shapes = [shape[1:] for shape in shapes]
        if experts := shapes[0][0] if first.kind == "experts" else 0:
            shapes = [(experts * outputs, inputs) for _, outputs, inputs in shapes]
            weight = weight._replace(groups=experts)
        found.append(Entry(weight, layers, shapes, experts))
    if unlisted := parameters.keys() - {name for entry in found for name in entry.weight.ours}:
        raise OrpoError(
            f"The family of {folder.name} names no tensor for the parameter {min(unlisted)}. "
            "Add it to the family's weights."
        )
    return sorted(found, key=lambda entry: entry.weight.ours != ("tokens.weight",))
