"""OpenAI's preference format: `input.messages`, `preferred_output` and `non_preferred_output`."""

from typing import Any

from orpo_exp.data.rows import Cells
from orpo_exp.data.schemas._columns import Columns, Reader
from orpo_exp.data.schemas._prompts import answers_in, find_answers, reader
from orpo_exp.errors import SkipRow


def recognise(columns: Columns) -> Reader | None:
    if not {"input", "preferredoutput", "nonpreferredoutput"} <= columns.by_key.keys():
        return None
    request, answers = columns.find("prompt", ["input"]), find_answers(columns)
    if request is None or answers is None:
        return None

    def prompt(cells: Cells) -> Any:
        value = request.require(cells)
        if isinstance(value, dict) and value.get("tools"):
            raise SkipRow("the prompt defines tools, which is not supported")
        return value

    return reader(columns, prompt, answers_in(*answers))
