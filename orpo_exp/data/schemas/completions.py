"""A prompt and one answer, or one conversation that ends with it, for `loss=sft`."""

from typing import Any

from orpo_exp.data.rows import Cells
from orpo_exp.data.schemas import _names
from orpo_exp.data.schemas._columns import Columns, Reader
from orpo_exp.data.schemas._prompts import answers_in, find_prompt, reader, require_sft
from orpo_exp.data.schemas._verdicts import BadAnswer, find_verdict
from orpo_exp.data.turns import is_conversation


def recognise(columns: Columns) -> Reader | None:
    if columns.overrides.keys() & {"text", "label"}:
        return None
    answer = columns.find("chosen", _names.CHOSEN, _names.COMPLETION)
    prompt = answer and find_prompt(columns)
    if answer is None or prompt is None:
        answer = answer or columns.find("conversation", ["messages"], ["conversations", "contents"])
        if answer is None or not columns.mostly(answer, is_conversation):
            return None
    elif answer.key == "target" and columns.taken["prompt"].key == "text":
        return None  # Labelled text.
    require_sft(columns, "one answer a row", "rejected")
    verdict = find_verdict(columns)

    def answers(cells: Cells) -> dict[str, Any]:
        if verdict and verdict(cells) is False:
            raise BadAnswer(f"{columns.taken['verdict'].name} marks the answer as a bad one")
        return answers_in(answer)(cells)

    return reader(columns, prompt, answers)
