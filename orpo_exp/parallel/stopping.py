"""Requests to stop, held until the work reaches a point where it can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from orpo_exp.errors import Interrupted
from orpo_exp.parallel import hosts

requested = threading.Event()


class StopRequested(Interrupted):
    """Raised between two pieces of work, so the state is whole and can be saved."""


def _request(number: int, _: object) -> None:
    # Schedulers repeat SIGTERM by themselves, so only a person's second Ctrl-C is impatient.
    if requested.is_set() and number == signal.SIGINT:
        raise KeyboardInterrupt
    if not requested.is_set():
        os.write(2, b"\nStopping once this step is saved. Ctrl-C again stops at once.\n")
    requested.set()


@contextmanager
def deferred(when: bool = True) -> Iterator[None]:
    """Meanwhile, Ctrl-C and SIGTERM only set `requested`."""
    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main and when else ()
    before = {number: signal.signal(number, _request) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def is_asked() -> bool:
    """Every host gets the same answer, whichever of them got the signal."""
    return any(hosts.gather("stop?", requested.is_set()))


def stop_if_asked() -> None:
    if is_asked():
        raise StopRequested
