"""Writes safetensors files a tensor at a time. The library's own writer wants a whole file's."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 4 * 2**30
_TYPE_CODES = {"float32": "F32", "bfloat16": "BF16"}

Shapes = dict[str, tuple[int, ...]]


def shard_files(shapes: Shapes, dtype: str) -> dict[str, Shapes]:
    """By each file's name: one, or numbered shards."""
    sizes = {name: math.prod(shape) * jnp.dtype(dtype).itemsize for name, shape in shapes.items()}
    shards: list[Shapes] = [{}]
    for name, shape in shapes.items():
        if shards[-1] and sum(sizes[held] for held in shards[-1]) + sizes[name] > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    if len(shards) == 1:
        return {SINGLE_FILE: shapes}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": x for n, x in enumerate(shards, 1)}


def shard_index(files: dict[str, Shapes], dtype: str) -> dict[str, object]:
    values = sum(math.prod(shape) for shard in files.values() for shape in shard.values())
    weight_map = {name: file for file, shard in files.items() for name in shard}
    return {
        "metadata": {"total_size": values * jnp.dtype(dtype).itemsize},
        "weight_map": weight_map,
    }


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
