"""A prompt, a chosen and a rejected answer: strings, messages or a mix."""

from orpo_exp.data.schemas._columns import Columns, Reader
from orpo_exp.data.schemas._prompts import pair_reader


def recognise(columns: Columns) -> Reader | None:
    return pair_reader(columns)
