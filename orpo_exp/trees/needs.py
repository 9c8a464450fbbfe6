"""What a loss needs of the data."""

from enum import StrEnum
from typing import NamedTuple


class Unit(StrEnum):
    """What a loss gives one value for."""

    CHOSEN = "chosen"  # An example's best answer.
    PAIR = "pair"  # A chosen answer and a rejected one.
    VERDICT = "verdict"  # One answer that is good or bad.
    RANKING = "ranking"  # All of an example's answers.


class Needs(NamedTuple):
    unit: Unit = Unit.PAIR
    nll_scope: str = "response"
    columns: tuple[str, ...] = ()  # Of numbers, by their names in the file.
    keeps_ties: bool = False  # Whether a row whose answers all tie is an example too.
