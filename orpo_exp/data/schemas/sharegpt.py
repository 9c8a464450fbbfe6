"""ShareGPT: `conversations` of `from` and `value`, and an answer on each side."""

from orpo_exp.data.schemas._columns import Columns, Reader
from orpo_exp.data.schemas._prompts import answers_in, find_answers, reader
from orpo_exp.data.turns import is_messages


def recognise(columns: Columns) -> Reader | None:
    turns = columns.by_key.get("conversations")
    if turns is None or "prompt" in columns.overrides or not columns.mostly(turns, is_messages):
        return None
    answers = find_answers(columns)
    return answers and reader(columns, columns.take("prompt", turns).require, answers_in(*answers))
