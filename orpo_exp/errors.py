"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable


class OrpoError(ValueError):
    """Bad input, or a run that can't go on. The message names the cause and the remedy."""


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
