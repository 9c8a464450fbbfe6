"""What containers hand to schemas (tables of rows), and schemas to the tokeniser (samples)."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from orpo_exp.errors import OrpoError, SkipRow

MAX_ROW_CHARS = 4_000_000  # About a million tokens.

Cells = Mapping[str, Any]
Message = dict[str, str]


class Number(str):
    """A JSON number, kept as it was typed."""


class Row(NamedTuple):
    place: str  # For errors, such as "line 3".
    cells: Cells  # By the column's name as typed.
    problem: str | None = None  # Why the row is of no use, if the container already knows.


@dataclass
class Table:
    """One file, or one dataset. `rows` starts from the top each time that it is called."""

    name: str
    rows: Callable[[], Iterator[Row]]
    notes: list[str] = field(default_factory=list)  # What reading it had to assume.


class Sample(NamedTuple):
    """A row's meaning, as text."""

    prompt: str | list[Message] | None  # None for plain text.
    chosen: str
    rejected: str | None = None
    system: str = ""
    is_chat: bool = False  # A string prompt is a user's turn, even for a model with no template.
    notes: tuple[str, ...] = ()  # What was repaired. The data check counts these.
    label: str | None = None  # For labelled text: the one spelling of the chosen answer's class.


class TokenSample(NamedTuple):
    """A row's meaning, where the file already holds ids."""

    prompt: list[int]
    chosen: list[int]
    rejected: list[int] | None


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """One spelling for "Response A", "response-a", "responseA" and " response_a "."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name.strip()


def too_large(table: str, place: str) -> OrpoError:
    return OrpoError(
        f"{table}, {place}: this row is over the limit of {MAX_ROW_CHARS:,} characters. "
        "Look for a missing quote or line break there, or split the row."
    )


def size_of(value: Any) -> int:
    """About how many characters a cell would take in a file."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    return sum(map(size_of, value)) if isinstance(value, list | tuple) else 1


def as_text(value: Any, what: str) -> str:
    """A cell as the text that was typed. `what` names it in the reason for a skip."""
    if isinstance(value, str):
        return str(value)
    if value is None or (isinstance(value, float) and value != value):  # pandas' gaps are NaN.
        raise SkipRow(f"{what} is null")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes | Mapping | list | tuple):
        raise SkipRow(f"{what} is a {type(value).__name__}, not text or messages")
    return str(value)


def shared_length(first: list[int], second: list[int]) -> int:
    """How many ids both begin with."""
    if second[: len(first)] == first:
        return len(first)
    differs = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differs, len(second))
