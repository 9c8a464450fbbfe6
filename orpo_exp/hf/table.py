"""A family's name table with this model's sizes: how their tensors and ours map to each other."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from orpo_exp.errors import OrpoError
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.models.architecture import Architecture
from orpo_exp.models.spec import Weight


class Entry(NamedTuple):
    weight: Weight
    layers: int | None  # None for a tensor outside the stacks.
    shapes: list[tuple[int, ...]]  # Of each of our parts, in one layer.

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


def entries(folder: ModelFolder) -> list[Entry]:
    """The tensors that this model has. The embedding is the first."""
    parameters, found = Architecture(folder.spec).parameters(), []
    for weight in folder.family.weights(folder.spec):
        if weight.ours[0] in parameters:
            shapes, stacked = (
                [parameters[name].shape for name in weight.ours],
                "{}" in weight.theirs,
            )
            layers = shapes[0][0] if stacked else None
            found.append(Entry(weight, layers, [shape[stacked:] for shape in shapes]))
    if unlisted := parameters.keys() - {name for entry in found for name in entry.weight.ours}:
        raise OrpoError(
            f"The family of {folder.name} names no tensor for the parameter {min(unlisted)}. "
            "Add it to the family's weights."
        )
    return sorted(found, key=lambda entry: entry.weight.ours != ("tokens.weight",))
