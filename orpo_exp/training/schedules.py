"""Learning-rate schedules, as transformers has them."""

import math
from collections.abc import Callable

from orpo_exp.config.settings import OptimSettings


def learning_rate(settings: OptimSettings, done: int, total: int | None) -> float:
    """The rate of the step that follows `done` steps. With no `total`, a fall to 0 never begins."""
    warmup = settings.warmup_steps
    if done < warmup:
        return settings.lr * done / warmup
    progress = 0 if total is None else (done - warmup) / max(1, total - warmup)
    timescale = warmup or 10_000
    shapes: dict[str, Callable[[], float]] = {
        "constant": lambda: 1.0,
        "linear": lambda: max(0.0, 1 - progress),
        "cosine": lambda: (1 + math.cos(math.pi * progress)) / 2,
        "inverse_sqrt": lambda: math.sqrt(timescale / (done - warmup + timescale)),
    }
    return settings.lr * shapes[settings.schedule]()
