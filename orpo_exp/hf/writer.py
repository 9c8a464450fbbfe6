"""Writes safetensors files a tensor at a time. The library's own writer wants a whole file's."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from orpo_exp.storage.paths import write_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 4 * 2**30
_TYPE_CODES = {"float32": "F32", "bfloat16": "BF16"}

Shapes = dict[str, tuple[int, ...]]


def write_model(shapes: Shapes, tensors: Iterator[np.ndarray], dtype: str, target: Path) -> None:
    """One file, or numbered shards and their index. `tensors` come in the order of `shapes`."""
    sizes = {name: math.prod(shape) * jnp.dtype(dtype).itemsize for name, shape in shapes.items()}
    shards: list[Shapes] = [{}]
    for name, shape in shapes.items():
        if shards[-1] and sum(sizes[held] for held in shards[-1]) + sizes[name] > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        numbered = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        file = SINGLE_FILE if len(shards) == 1 else numbered
        write_file(shard, tensors, dtype, target / file)
        weight_map |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        write_json(target / INDEX_FILE, index)


def write_file(shapes: Shapes, tensors: Iterator[np.ndarray], dtype: str, file: Path) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * jnp.dtype(dtype).itemsize
        header[name] = {"dtype": _TYPE_CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # So that readers can map the values in place.
    with file.open("wb") as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        for shape in shapes.values():
            tensor = np.ascontiguousarray(next(tensors), jnp.dtype(dtype))
            assert tensor.shape == shape
            stream.write(tensor.reshape(-1).view(np.uint8).data)
