"""A prompt and one answer, or one conversation that ends with it, for `loss=sft`."""

from typing import Any

from orpo_exp.data.rows import Cells
from orpo_exp.data.schemas import _names
from orpo_exp.data.schemas._columns import Columns, Reader
from orpo_exp.data.schemas._prompts import answers_in, find_prompt, reader, require_sft
from orpo_exp.data.turns import is_conversation
from orpo_exp.errors import SkipRow

_GOOD = {"true", "1", "yes", "good", "desirable", "up"}
_BAD = {"false", "0", "-1", "no", "bad", "undesirable", "down"}


def _plain(text: str) -> str:
    return text.strip().lower().removesuffix(".0")


def _are_verdicts(texts: list[str]) -> bool:
    found = set(map(_plain, texts))
    return bool(found) and (found <= _GOOD | _BAD or "false" in found)


def recognise(columns: Columns) -> Reader | None:
    if columns.overrides.keys() & {"text", "label"}:
        return None
    answer = columns.find("chosen", _names.CHOSEN, _names.COMPLETION)
    prompt = answer and find_prompt(columns)
    if answer is None or prompt is None:
        answer = answer or columns.find("conversation", ["messages"], ["conversations"])
        if answer is None or not columns.mostly(answer, is_conversation):
            return None
    elif answer.key == "target" and columns.taken["prompt"].key == "text":
        return None  # Labelled text.
    require_sft(columns, "one answer a row", "rejected")
    # Unpaired preferences mark the bad answers.
    named = (columns.by_key[key] for key in _names.VERDICT if key in columns.by_key)
    verdict = next((c for c in named if _are_verdicts(columns.texts(c))), None)
    if verdict:
        columns.take("keep if true", verdict)

    def answers(cells: Cells) -> dict[str, Any]:
        if verdict and _plain(verdict.text_or_empty(cells)) in _BAD:
            raise SkipRow(f"{verdict.name} marks the answer as a bad one")
        return answers_in(answer)(cells)

    return reader(columns, prompt, answers)
