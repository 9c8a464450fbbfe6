"""AdamW, and transformers' learning-rate schedules."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import optax

from orpo_exp.batch import Params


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


def adamw_direction(settings: OptimSettings, decays: Params) -> optax.GradientTransformation:
    """AdamW without its learning rate, which the step takes as an array so as not to recompile.

    `decays` says for each parameter whether weight decay applies.
    """
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        optax.scale_by_adam(b1=0.9, b2=0.999, eps=1e-8),
        optax.add_decayed_weights(settings.weight_decay, decays),
    )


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
