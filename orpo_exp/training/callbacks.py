"""Users' callbacks, as one hook. Process 0 calls them, and every host learns what they said."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from orpo_exp import registry
from orpo_exp.errors import OrpoError, StopTraining, UserCodeError
from orpo_exp.parallel import hosts
from orpo_exp.training.loop import Hook, Loop

_KEY = "train.callbacks"
_METHODS = {"train": "on_step", "eval": "on_eval"}


def find_callback(name: str) -> Any:
    kind = registry.resolve(_KEY, name)
    if not any(hasattr(kind, method) for method in _METHODS.values()):
        raise OrpoError(
            f"{_KEY} names {name}, which would never be called. Make it a class with "
            "on_step(self, step, metrics), on_eval(self, step, metrics), or both."
        )
    return kind


class Callbacks(Hook):
    """It must come first, so that the others see the metrics that it adds."""

    def __init__(self, names: Sequence[str], run: Any) -> None:
        self.sees_steps = any(hasattr(find_callback(name), "on_step") for name in names)
        self.callbacks = []
        for name in names if hosts.is_main() else ():
            with registry.user_code(f"The callback {name}"):
                self.callbacks.append((name, registry.construct(find_callback(name), run=run)))

    def needs_state(self, step: int) -> bool:
        return self.sees_steps  # It may end the run at any of them.

    def on_metrics(self, loop: Loop, split: str, metrics: dict[str, Any]) -> None:
        if loop.error:
            return
        added, stop, error = hosts.on_main("callbacks", lambda: self._call(loop, split, metrics))
        metrics |= added
        if error:
            loop.error = UserCodeError(error)
        elif stop:
            loop.finish_here(stop)

    def added_at_rung(self, loop: Loop, metrics: dict[str, Any]) -> dict[str, Any]:
        """A sweep may rank by these. A wish to stop is ignored, as the run alone never gets it."""
        added, _, error = hosts.on_main("callbacks", lambda: self._call(loop, "eval", metrics))
        if error:
            raise UserCodeError(error)
        return added

    def _call(self, loop: Loop, split: str, metrics: dict[str, Any]) -> tuple[dict, str, str]:
        """The metrics that they add, any reason to stop, and any error."""
        added: dict[str, Any] = {}
        stop = ""
        for name, callback in self.callbacks:
            method = getattr(callback, _METHODS[split], None)
            what = f"{name}.{_METHODS[split]}"
            try:
                with registry.user_code(what):
                    returned = method and method(loop.step, metrics | added)
                added |= _new_metrics(what, returned, metrics | {"step": loop.step, "split": split})
            except StopTraining as request:
                stop = stop or f"{name} raised StopTraining" + (
                    f": {request}" if request.args else ""
                )
            except OrpoError as error:
                return added, stop, str(error)
        return added, stop, ""


def _new_metrics(what: str, returned: Any, line: dict[str, Any]) -> dict[str, Any]:
    if returned is None:
        return {}
    if not isinstance(returned, Mapping):
        raise OrpoError(
            f"{what} returned a {type(returned).__name__}. Return a dict of metrics, or nothing. "
            "To finish the run, raise orpo_exp.StopTraining."
        )
    new = {}
    for name, given in returned.items():
        value = np.asarray(given).item() if getattr(given, "size", None) == 1 else given
        if not isinstance(value, int | float | str | None):
            raise OrpoError(f"{what} returned a {type(value).__name__} for '{name}'. Use a number.")
        if name not in line:
            new[str(name)] = value
        elif value is not line[name] and value != line[name]:
            raise OrpoError(f"{what} would change the metric '{name}'. Give yours another name.")
    return new
