"""Who keeps compiled programs, and for how long."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Programs:
    """A job owns one, and a sweep's trials share one. Its programs are freed with it."""

    def __init__(self) -> None:
        self._built: dict[Hashable, Any] = {}

    def get(self, build: Callable[..., T], *arguments: Hashable) -> T:
        """`build(*arguments)`, built only the first time."""
        if (build, arguments) not in self._built:
            self._built[build, arguments] = build(*arguments)
        return self._built[build, arguments]


def paced(result: T) -> T:
    """A CPU takes a call's scratch memory when it is queued, so there we never queue ahead."""
    import jax  # The command's refusals come before JAX is loaded.

    return jax.block_until_ready(result) if jax.default_backend() == "cpu" else result
