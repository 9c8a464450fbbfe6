"""The arithmetic that a step can't do without, and its share of what the devices could do."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from orpo_exp.kernels.matmul import matmul
from orpo_exp.parallel.chips import known_chip
from orpo_exp.training.layout import Layout


def useful_flops(layout: Layout, lengths: np.ndarray) -> float:
    """Of the weights' products, with each prompt once, and nothing recomputed. Attention's own
    products are left out. `lengths` is [examples, 3]."""
    architecture, spec = layout.architecture, layout.architecture.spec
    prompts, chosen, rejected = lengths.sum(axis=0, dtype=np.int64).tolist()
    answers = chosen + rejected * layout.loss.needs_pairs
    trunks = 0 if layout.has_encoder else prompts - len(lengths)
    products = spec.vocab_size * spec.width * (answers + trunks * layout.loss.scores_prompt)
    sizes = architecture.active_sizes()
    for name, parameter in architecture.parameters().items():
        if parameter.kind or len(parameter.shape) == 3:
            tokens = prompts if name.startswith(("encoder_", "memory_")) else trunks + answers
            products += sizes[name] * tokens
    return float(products * (4 if architecture.lora else 6))  # Frozen weights have no gradient.


def count_tokens(layout: Layout, lengths: np.ndarray) -> int:
    """With each prompt once."""
    return int((lengths @ [1, 1, layout.loss.needs_pairs]).sum())


def accelerator_rates(layout: Layout, lengths: np.ndarray, seconds: float) -> dict[str, float]:
    if layout.device.platform == "cpu":
        return {}
    rates = {"tokens_per_second": count_tokens(layout, lengths) / seconds}
    if chip := known_chip(layout.device):
        peak = chip.tflops * 1e12 * layout.mesh.size
        rates["mfu"] = useful_flops(layout, lengths) / seconds / peak
    return rates


def matmul_rate(dtype: str, seconds: float = 5) -> float:
    """One device's median FLOP/s in large square products."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    square, rates = jnp.ones((size, size), dtype), []
    multiply = jax.jit(lambda a, b: matmul("ij,jk->ik", a, b))
    multiply(square, square).block_until_ready()
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        multiply(square, square).block_until_ready()
        rates.append(2 * size**3 / (time.perf_counter() - began))
    return statistics.median(rates)
