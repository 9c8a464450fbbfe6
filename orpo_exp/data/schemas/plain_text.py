"""Plain text, for `loss=sft`."""

from orpo_exp.data.rows import Answer, Cells, Sample, as_text
from orpo_exp.data.schemas import _names
from orpo_exp.data.schemas._columns import Columns, Reader
from orpo_exp.data.schemas._lone import require_sft
from orpo_exp.data.schemas.labelled import has_unread_answers
from orpo_exp.data.turns import is_conversation, is_transcript, make_sample


def recognise(columns: Columns) -> Reader | None:
    if "role" in columns.by_key and "text" not in columns.overrides:
        return None  # The messages of one conversation.
    text = columns.find("text", _names.TEXT)
    if text is None or (columns.context.needs_pairs and has_unread_answers(columns)):
        return None
    require_sft(columns, "plain text", "label")
    every_turn = columns.context.needs.nll_scope == "assistant"

    def read(cells: Cells) -> Sample:
        value = as_text(text.require(cells), text.name)
        if is_transcript(value) and is_conversation(value) and not columns.context.keep_strings:
            return make_sample(None, {text.name: value}, every_turn=every_turn)
        return Sample(None, (Answer(value),))

    return read
