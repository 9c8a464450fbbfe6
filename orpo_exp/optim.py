"""AdamW, and transformers' learning-rate schedules."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from orpo_exp.batch import Params

ADAM = optax.scale_by_adam(b1=0.9, b2=0.999, eps=1e-8)


@dataclass(frozen=True)
class OptimSettings:
    lr: float = field(default=1e-5, metadata={"min": 0})
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "linear"
    warmup_steps: int = field(default=0, metadata={"min": 0})
    weight_decay: float = field(default=0.0, metadata={"min": 0})
    clip_norm: float = field(default=1.0, metadata={"min": 0})

    @property
    def follows_horizon(self) -> bool:
        return self.schedule in ("linear", "cosine")


def adamw_updates(
    grads: Params,
    norm: jax.Array,
    moments: Any,
    params: Params,
    decays: Params,
    rate: Any,
    weight_decay: jax.Array,
    clip_norm: jax.Array,
) -> tuple[Params, Any]:
    """Every number may be an array, so that none recompiles. `decays` has a flag a parameter."""
    shrink = jnp.where((clip_norm > 0) & (norm > clip_norm), clip_norm / norm, 1)
    directions, moments = ADAM.update(optax.tree.scale(shrink, grads), moments)

    def descend(direction: jax.Array, value: jax.Array, does_decay: bool) -> jax.Array:
        return -rate * (direction + weight_decay * value if does_decay else direction)

    return jax.tree.map(descend, directions, params, decays), moments


def learning_rate(settings: OptimSettings, done: int, total: int) -> float:
    """The rate of the step that follows `done` steps."""
    warmup = settings.warmup_steps
    if done < warmup:
        return settings.lr * done / warmup
    progress = (done - warmup) / max(1, total - warmup)
    timescale = warmup or 10_000
    shapes: dict[str, Callable[[], float]] = {
        "constant": lambda: 1.0,
        "linear": lambda: max(0.0, 1 - progress),
        "cosine": lambda: (1 + math.cos(math.pi * progress)) / 2,
        "inverse_sqrt": lambda: math.sqrt(timescale / (done - warmup + timescale)),
    }
    return settings.lr * shapes[settings.schedule]()
