"""The errors that users are meant to read."""

import difflib
import re
from collections.abc import Iterable

EXIT_FAILED, EXIT_INTERRUPTED = 1, 75
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded|File too large")


class OrpoError(ValueError):
    """Bad input, or a run that can't go on. The message names the cause and the remedy."""


class Unavailable(OrpoError):
    """The hub didn't deliver, or a model has no tokenizer. A plan can do without either."""


class Diverged(OrpoError):
    """Training has ruined the model, and would do so again."""


class UserCodeError(OrpoError):
    """A user's own loss, optimiser, callback, tracker or plugin raised an error."""


class SkipRow(Exception):
    """This row of data can't be used. The message is the reason that is listed for it."""


class StopTraining(Exception):
    """Raise it from a callback to finish the run at this step, with its export."""


class Interrupted(Exception):
    """The run stopped on request and can be resumed."""


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """A sentence to append that suggests the closest option, or nothing."""
    close = difflib.get_close_matches(word, list(options), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error)
    is_refused = "RESOURCE_EXHAUSTED" in text or "Out of memory" in text
    return isinstance(error, MemoryError) or (is_refused and not _DISK_FULL.search(text))


def explain(error: BaseException) -> str | None:
    """The cause and the remedy, for a person. None means a fault of ours."""
    text = str(error)
    if isinstance(error, OrpoError | Interrupted | KeyboardInterrupt):
        return text or "Stopped."
    if full := _DISK_FULL.search(text):
        return (
            f"The disk is full ({full[0]}). Earlier checkpoints are whole. Free some space for "
            "run_dir and the cache, and run the same command again."
        )
    if isinstance(error, OSError):
        return f"{first_line(error)}. Check the path and its permissions, and run again."
    if is_out_of_memory(error):
        return f"Out of memory ({first_line(error)}). Lower train.microbatch_tokens."
    if any(sign in text.lower() for sign in ("gloo", "coordination", "barrier", "nccl")):
        return (
            "Another host has stopped. See its output, and run the same command on all to resume."
        )
    return None
