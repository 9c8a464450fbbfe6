"""A rough model of a step's traffic and time. It is only good for comparing layouts."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from orpo_exp.parallel.chips import chip_or_guess
from orpo_exp.training import memory
from orpo_exp.training.layout import Layout

_EFFICIENCY = 0.6  # The share of its peak that a device reaches while it computes.


class Traffic(NamedTuple):
    """The bytes that one device sends."""

    weights: float  # For each call: they are gathered twice, and their gradient is scattered.
    activations: float  # For each slot of a row.


def sampled_calls(layout: Layout, steps: int) -> list[list[int]]:
    """For each of some steps, the slots of each call's rows."""
    batches = layout.workload.batches(steps)
    return [[call.slots for call in layout.work(batch).calls] for batch in batches]


def traffic(layout: Layout) -> Traffic:
    architecture, spec, shape = layout.architecture, layout.architecture.spec, layout.mesh.shape
    tensor, sequence = shape["tensor"], shape["sequence"]
    size, recomputes = jnp.dtype(architecture.dtype).itemsize, architecture.remat == "full"
    held = memory.count_parameters(architecture) / tensor * size
    ways = shape["fsdp"] * sequence
    weights = 3 * held * (1 - 1 / ways) + 2 * held / ways * (1 - 1 / shape["data"])
    summed = (4 + recomputes) * spec.width * 2 * (1 - 1 / tensor)
    key_heads = max(spec.num_kv_heads, tensor * sequence)
    heads = 2 * (spec.heads + key_heads) * spec.head_size / tensor
    traded = 3 * heads * (1 - 1 / sequence)  # Forward, again when it is recomputed, and backward.
    return Traffic(weights, spec.layers * size * (summed + traded) / sequence)


def step_bytes(layout: Layout, calls: list[list[int]]) -> Traffic:
    """A step's mean, in all its calls."""
    each, slots = traffic(layout), np.concatenate(calls)
    return Traffic(
        each.weights * len(slots) / len(calls), each.activations * slots.sum() / len(calls)
    )


def step_seconds(layout: Layout, calls: list[list[int]]) -> float:
    """The weights' traffic hides behind compute, and the rest doesn't."""
    architecture, chip = layout.architecture, chip_or_guess(layout.device)
    passes = (2 if architecture.lora else 3) + 0.75 * (architecture.remat == "full")
    active = sum(architecture.active_sizes().values()) * layout.devices / layout.mesh.size
    compute = 2 * passes * active / (_EFFICIENCY * chip.tflops * 1e12)
    (weights, activations), link, slots = traffic(layout), chip.link_gb * 1e9, np.concatenate(calls)
    seconds = np.maximum(slots * compute, weights / link) + slots * activations / link
    return seconds.sum() / len(calls)
