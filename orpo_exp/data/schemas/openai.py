"""OpenAI's preference format: `input.messages`, `preferred_output` and `non_preferred_output`."""

from orpo_exp.data.schemas._columns import Columns, Reader
from orpo_exp.data.schemas._prompts import answers_in, find_answers, reader


def recognise(columns: Columns) -> Reader | None:
    if not {"input", "preferredoutput", "nonpreferredoutput"} <= columns.by_key.keys():
        return None
    request, answers = columns.find("prompt", ["input"]), find_answers(columns)
    if request is None or answers is None:
        return None

    return reader(columns, request.require, answers_in(*answers))
