"""Moves weights between safetensors files and our parameters, by a family's name table."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from orpo_exp.batch import Params
from orpo_exp.console import warn
from orpo_exp.errors import OrpoError, first_line
from orpo_exp.hf.folder import INDEX_FILE, SINGLE_FILE, ModelFolder
from orpo_exp.mesh import sharding
from orpo_exp.models.decoder import Architecture
from orpo_exp.models.layers import ACTIVATIONS
from orpo_exp.models.spec import Weight
from orpo_exp.paths import write_json

SHARD_BYTES = 4 * 2**30
_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$")  # Old checkpoints store constants.


def abstract_params(architecture: Architecture, mesh: Mesh) -> Params:
    """The parameters' shapes and shardings, without values."""
    flat = {
        name: jax.ShapeDtypeStruct(p.shape, jnp.float32, sharding=sharding(mesh, p.axes, p.shape))
        for name, p in architecture.parameters().items()
    }
    return unflatten_dict(flat, sep=".")


def load_params(folder: ModelFolder, mesh: Mesh) -> Params:
    """Float32 parameters on the mesh. Each host reads only the slices that its devices hold."""
    if folder.spec.activation not in ACTIVATIONS:
        raise OrpoError(
            f"{folder.name} uses the activation '{folder.spec.activation}'. "
            f"Use a model with one of: {', '.join(ACTIVATIONS)}."
        )
    wanted = flatten_dict(abstract_params(Architecture(folder.spec), mesh), sep=".")
    params = {}
    with ExitStack() as files:
        stored = _open_tensors(folder, files)
        for weight in _weights_in(folder, wanted):
            shape = wanted[weight.ours[0]].shape
            tensors = _take_tensors(folder, stored, weight, shape)
            for part, name in enumerate(weight.ours):
                read = partial(_read_slice, tensors, weight, part, shape)
                params[name] = jax.make_array_from_callback(shape, wanted[name].sharding, read)
        _report_unused(folder, stored, params["tokens.weight"])
    return unflatten_dict(params, sep=".")


def save_params(params: Params, folder: ModelFolder, target: Path, dtype: str) -> None:
    """Write safetensors under transformers' names, holding one shard in memory at a time."""
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        save_file(pending, target / f"{len(shards)}.part", metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in _their_tensors(params, folder):
        tensor = np.ascontiguousarray(tensor, jnp.dtype(dtype))
        if pending and sum(t.nbytes for t in pending.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        pending[name] = tensor
        total += tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        numbered = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        file = SINGLE_FILE if len(shards) == 1 else numbered
        (target / f"{index}.part").rename(target / file)
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index_file = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(target / INDEX_FILE, index_file)


def _weights_in(folder: ModelFolder, flat: dict[str, Any]) -> list[Weight]:
    return [weight for weight in folder.family.WEIGHTS if weight.ours[0] in flat]


def _open_tensors(folder: ModelFolder, files: ExitStack) -> dict[str, Any]:
    stored = {}
    for path in folder.weight_files:
        try:
            file = files.enter_context(safe_open(path, framework="numpy"))
        except (SafetensorError, OSError) as error:
            raise OrpoError(
                f"{path} is not a whole safetensors file ({first_line(error)}). Download it again."
            ) from error
        for name in file.keys():  # noqa: SIM118 (not a dict)
            stored[name.removeprefix(folder.family.PREFIX)] = file.get_slice(name)
    return stored


def _take_tensors(
    folder: ModelFolder, stored: dict[str, Any], weight: Weight, shape: tuple[int, ...]
) -> list[Any]:
    """Remove and check the stored tensors of one table entry: one a layer, or just one."""
    layers, (outputs, *inputs) = (shape[0], shape[1:]) if "{}" in weight.theirs else (1, shape)
    expected = [outputs * len(weight.ours), *inputs][:: -1 if weight.transposed else 1]
    tensors = []
    for layer in range(layers):
        name = weight.theirs.format(layer)
        tensor = stored.pop(name.removeprefix(folder.family.PREFIX), None)
        if tensor is None and weight.ours == ("tokens.weight",) and folder.spec.tied_head:
            tensor = stored.pop("lm_head.weight", None)  # Either name may be the one that is kept.
        if tensor is None or list(tensor.get_shape()) != expected:
            found = "is missing" if tensor is None else f"has the shape {tensor.get_shape()}"
            raise OrpoError(
                f"The weight {name} of {folder.name} {found}, but config.json calls for "
                f"{expected}. Use the config.json that belongs to these weights."
            )
        tensors.append(tensor)
    return tensors


def _read_slice(
    tensors: list[Any], weight: Weight, part: int, shape: tuple[int, ...], index: Any
) -> np.ndarray:
    ranges = [range(size)[cut] for cut, size in zip(index, shape, strict=True)]
    stacked = "{}" in weight.theirs
    layers, (outputs, *inputs) = (ranges[0], ranges[1:]) if stacked else (range(1), ranges)
    offset = part * shape[stacked]
    cuts = [slice(outputs.start + offset, outputs.stop + offset)]
    cuts += [slice(span.start, span.stop) for span in inputs]
    values = np.empty((len(layers), len(outputs), *map(len, inputs)), np.float32)
    for into, layer in zip(values, layers, strict=True):
        tensor = tensors[layer]
        into[...] = tensor[tuple(cuts[::-1])].T if weight.transposed else tensor[tuple(cuts)]
    return values if stacked else values[0]


def _report_unused(folder: ModelFolder, stored: dict[str, Any], embedding: jax.Array) -> None:
    head = stored.pop("lm_head.weight", None)
    if head is not None and not np.array_equal(head[:].astype(np.float32), embedding):
        raise OrpoError(
            f"config.json of {folder.name} ties the head to the embedding, but the stored head "
            'differs from it. Set "tie_word_embeddings": false there.'
        )
    if unused := [name for name in stored if not _BUFFERS.search(name)]:
        count = sum(math.prod(stored[name].get_shape()) for name in unused)
        warn(
            f"{len(unused)} tensors of {folder.name} ({count:,} values), such as {unused[0]}, are "
            "no part of the model that its config.json describes. They are left out."
        )


def _their_tensors(params: Params, folder: ModelFolder) -> Iterator[tuple[str, np.ndarray]]:
    flat = flatten_dict(params, sep=".")
    for weight in _weights_in(folder, flat):
        parts = [np.asarray(flat[name]) for name in weight.ours]
        layers = zip(*parts, strict=True) if "{}" in weight.theirs else [tuple(parts)]
        for layer, pieces in enumerate(layers):
            tensor = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            yield weight.theirs.format(layer), tensor.T if weight.transposed else tensor
