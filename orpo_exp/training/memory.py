"""What a device must hold, and what to change when it can't. Plans and real runs share this."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from orpo_exp.config.settings import Config
from orpo_exp.errors import OrpoError, first_line, is_out_of_memory
from orpo_exp.training.layout import Layout

GIB = 2**30


def bytes_on_a_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def resident_gib(layout: Layout) -> float:
    """The weights, the optimiser's state and the gradient, which stay from step to step."""
    state = layout.abstract_state()
    return (bytes_on_a_device(state) + bytes_on_a_device(state.params)) / GIB


def advice(config: Config, layout: Layout, limit_gib: float | None) -> list[str]:
    """Only changes that can help. Those that keep the result come first."""
    mesh, architecture, resident = layout.mesh, layout.architecture, resident_gib(layout)
    spread = [f"use mesh=fsdp, not mesh.data={mesh.shape['data']}"] * (mesh.shape["data"] > 1)
    lora = ["set model.lora.rank=16 to train adapters alone"] * (architecture.lora is None)
    if limit_gib is not None and resident > 0.8 * limit_gib:
        ways = mesh.size // mesh.shape["data"]
        enough = 2 ** math.ceil(math.log2(ways * resident / (0.6 * limit_gib)))
        return [*spread, f"shard the model over {enough} such devices or more", *lora]
    longest = max(layout.workload.trained.sum(axis=1))
    options = {
        "use train.layout=packed": config.train.layout != "packed",
        "set train.remat=full": architecture.remat != "full",
        f"lower train.microbatch_tokens from {layout.limit}": layout.limit > 1.1 * longest,
        "use more devices, or raise mesh.tensor": True,
        "set model.dtype=bfloat16": architecture.dtype != "bfloat16",
        "lower data.max_length, as a row holds at least one whole pair": True,
    }
    return [*spread, *(text for text, helps in options.items() if helps), *lora]


@contextmanager
def advising(config: Config, layout: Layout) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error) or isinstance(error, OrpoError):
            raise
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        changes = "; ".join(advice(config, layout, limit and limit / GIB))
        raise OrpoError(
            f"Out of memory ({first_line(error)[:160]}). Weights, gradient and optimiser take "
            f"{resident_gib(layout):.1f} GiB a device. Try any of these: {changes}."
        ) from error
