"""A time limit on a user's code. The code stays on the main thread, and may set its own alarms."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class TimedOut(BaseException):
    """It is no `Exception`, so that the code's own handlers don't swallow it."""


def _time_out(*_: object) -> None:
    raise TimedOut


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Only the main thread can be interrupted, so on any other there is no limit."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    before = signal.signal(signal.SIGVTALRM, _time_out)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, before)
