"""Two whole conversations, as messages or transcripts, that differ in their last turn.

A prompt column may repeat what they share, as in UltraFeedback-binarized.
"""

from orpo_exp.data.schemas._columns import Columns, Reader
from orpo_exp.data.schemas._prompts import answers_in, find_answers, find_prompt, reader
from orpo_exp.data.turns import is_conversation


def recognise(columns: Columns) -> Reader | None:
    answers = find_answers(columns)
    if answers is None or not columns.mostly(answers[0], is_conversation):
        return None
    has_prompt = "prompt" in columns.by_key or "prompt" in columns.overrides
    return reader(columns, find_prompt(columns) if has_prompt else None, answers_in(*answers))
