"""Reads a checkpoint's safetensors into our parameters, by its family's name table."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from orpo_exp.console import warn
from orpo_exp.errors import OrpoError, first_line
from orpo_exp.hf.edits import edited
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.hf.table import Entry, entries
from orpo_exp.models.architecture import by_name, nested
from orpo_exp.types import Params

_HEAD = "lm_head.weight"
_EMBEDDING_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
# Old checkpoints store constants, and T5's a bias that nothing reads.
_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$|EncDecAttention\.relative")


class Stored:
    """A checkpoint's open tensors. Indexing one reads only that slice."""

    def __init__(self, folder: ModelFolder, tensors: dict[str, Any]) -> None:
        self.folder, self.unread = folder, tensors
        self._embedding: Any = None  # As stored.

    def take(self, entry: Entry, layer: int = 0) -> Any:
        folder, name = self.folder, entry.weight.theirs.format(layer)
        names = [name.removeprefix(folder.family.prefix)]
        if entry.weight.ours == ("tokens.weight",):  # Any of its names may be the one that is kept.
            names += [*_EMBEDDING_COPIES, *[_HEAD] * folder.spec.tied_head]
        tensor = next((self.unread.pop(name) for name in names if name in self.unread), None)
        if entry.weight.ours == ("tokens.weight",):
            self._embedding = tensor
        elif tensor is None and entry.weight.ours == ("head.weight",) and folder.base:
            tensor = (
                self._embedding if folder.base.spec.tied_head else None
            )  # Untied by an adapter.
        if tensor is not None:
            tensor = edited(folder, entry, name, tensor)
        if tensor is None or tuple(tensor.get_shape()) != entry.their_shape:
            found = "is missing" if tensor is None else f"has the shape {tensor.get_shape()}"
            raise OrpoError(
                f"The weight {name} of {folder.name} {found}, but config.json calls for "
                f"{list(entry.their_shape)}. Use the config.json that belongs to these weights."
            )
        return tensor

    def head_differs(self) -> bool:
        """From the embedding, which must have been taken."""
        head, embedding = self.unread.pop(_HEAD, None), self._embedding
        if head is None:
            return False
        rows = embedding.get_shape()[0]
        blocks = (slice(start, min(start + 4096, rows)) for start in range(0, rows, 4096))
        return head.get_shape() != embedding.get_shape() or any(
            not np.array_equal(head[block], embedding[block]) for block in blocks
        )


@contextmanager
def open_tensors(folder: ModelFolder) -> Iterator[Stored]:
    tensors = {}
    with ExitStack() as files:
        for path in folder.weight_files:
            try:
                file = files.enter_context(safe_open(path, framework="numpy"))
            except (SafetensorError, OSError) as error:
                raise OrpoError(
                    f"{path} is not a whole safetensors file ({first_line(error)}). "
                    "Download it again."
                ) from error
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensors[name.removeprefix(folder.family.prefix)] = file.get_slice(name)
        yield Stored(folder, tensors)


def with_resolved_head(folder: ModelFolder) -> ModelFolder:
    """The model as its weights show it to be, for a family whose config can mislead."""
    if folder.family.resolve_head is None:
        return folder
    with open_tensors(folder) as stored:
        stored.take(entries(folder)[0])
        has_own_head = stored.head_differs()
    return replace(folder, config=folder.family.resolve_head(folder.config, has_own_head))


def load_params(folder: ModelFolder, like: Params) -> Params:
    """`like` gives types and shardings. Each host reads only the slices that its devices hold."""
    wanted, params = by_name(like), {}
    with open_tensors(folder) as stored:
        for entry in entries(folder):
            tensors = [stored.take(entry, layer) for layer in range(entry.layers or 1)]
            for part, name in enumerate(entry.weight.ours):
                read = partial(_read_slice, tensors, entry, part, wanted[name].dtype)
                params[name] = jax.make_array_from_callback(
                    wanted[name].shape, wanted[name].sharding, read
                )
            if name == "tokens.weight" and folder.spec.tied_head and stored.head_differs():
                raise OrpoError(
                    f"config.json of {folder.name} ties the head to the embedding, but the stored "
                    'head differs from it. Set "tie_word_embeddings": false there.'
                )
        _report_unused(stored)
    return nested(params)


def _read_slice(tensors: list[Any], entry: Entry, part: int, dtype: Any, index: Any) -> np.ndarray:
    layers = tensors[index[0]] if entry.layers else tensors
    cuts = index[1:] if entry.layers else index
    outputs, *inputs = (
        range(size)[cut] for cut, size in zip(cuts, entry.shapes[part], strict=True)
    )
    values = np.empty((len(layers), len(outputs), *map(len, inputs)), dtype)
    columns = [slice(span.start, span.stop) for span in inputs]
    numbers = range(len(tensors))[index[0]] if entry.layers else [0]
    for into, tensor, number in zip(values, layers, numbers, strict=True):
        for ours, theirs in entry.runs(part, outputs):
            cut = (theirs, *columns)
            into[ours] = tensor[cut[::-1]].T if entry.weight.transposed else tensor[cut]
        if not np.isfinite(into).all():
            raise OrpoError(
                f"The tensor {entry.weight.theirs.format(number)} of model.path holds NaN or "
                "infinity. Download the model again, or take an earlier checkpoint of it."
            )
    return values if entry.layers else values[0]


def _report_unused(stored: Stored) -> None:
    unused = {
        name: tensor
        for name, tensor in stored.unread.items()
        if not (_BUFFERS.search(name) or name in _EMBEDDING_COPIES)
    }
    if unused:
        count = sum(math.prod(tensor.get_shape()) for tensor in unused.values())
        warn(
            f"{len(unused)} tensors of {stored.folder.name} ({count:,} values), such as "
            f"{next(iter(unused))}, are no part of the model that its config.json describes. "
            "They are left out."
        )
