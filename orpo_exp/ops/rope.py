"""Rotary position embeddings, with the scalings that Llama and Mistral checkpoints use."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from orpo_exp.batch import Array
from orpo_exp.errors import OrpoError


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # [head size / 2], radians per position
    gain: float = 1.0


def make_rope(head_size: int, settings: Mapping[str, Any], max_positions: int) -> Rope:
    """`settings` is a Hugging Face `rope_parameters`, with `rope_theta` in it."""
    kind = settings.get("rope_type") or settings.get("type") or "default"
    plain = settings["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    trained_length = settings.get("original_max_position_embeddings") or max_positions
    factor = settings.get("factor") or max_positions / trained_length
    gain = 1.0
    # `slowed` says how far each frequency moves from its plain value to that value / factor.
    if kind in ("default", "dynamic"):  # Dynamic scaling starts past the longest text we accept.
        slowed = np.zeros_like(plain)
    elif kind == "linear":
        slowed = np.ones_like(plain)
    elif kind == "llama3":
        turns = trained_length * plain / (2 * math.pi)
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        slowed = np.clip((high - turns) / max(high - low, 1e-9), 0, 1)
    elif kind == "yarn":
        slowed, gain = _yarn_ramp(head_size, settings, trained_length), _yarn_gain(settings, factor)
    else:
        raise OrpoError(
            f"The rope scaling '{kind}' is not supported. "
            "Use a model with none, or with linear, dynamic, llama3 or yarn."
        )
    return Rope(tuple((plain * (1 - slowed + slowed / factor)).tolist()), gain)


def _yarn_ramp(head_size: int, settings: Mapping[str, Any], trained_length: int) -> np.ndarray:
    turns = np.array([settings.get("beta_fast") or 32, settings.get("beta_slow") or 1])
    exponents = np.log(trained_length / (2 * math.pi * turns)) / math.log(settings["rope_theta"])
    first, last = exponents * head_size / 2  # The frequencies that turn that often in training.
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return np.clip((np.arange(head_size // 2) - first) / max(last - first, 1e-3), 0, 1)


def _yarn_gain(settings: Mapping[str, Any], factor: float) -> float:
    if settings.get("attention_factor") is not None:
        return settings["attention_factor"]
    growth = 0.1 * math.log(max(factor, 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
    return 1 + growth


def rotation(rope: Rope, positions: Array) -> tuple[jax.Array, jax.Array]:
    """Cosines and sines, each [rows, length, 1, head size / 2]."""
    angles = jnp.asarray(positions, jnp.float32)[..., None, None] * jnp.array(rope.frequencies)
    return jnp.cos(angles) * rope.gain, jnp.sin(angles) * rope.gain


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """`x` is [rows, length, heads, head size]; its two halves are the planes' two coordinates."""
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
