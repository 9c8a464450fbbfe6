"""The parts of a reader that the schemas of prompts and answers share."""

from collections.abc import Callable
from typing import Any

from orpo_exp.data.rows import Cells, Sample, as_text
from orpo_exp.data.schemas import _names
from orpo_exp.data.schemas._columns import Column, Columns, Reader
from orpo_exp.data.turns import is_messages, make_sample, read_messages, turn
from orpo_exp.errors import SkipRow

Prompt = Callable[[Cells], Any]
Answers = Callable[[Cells], dict[str, Any]]


def find_prompt(columns: Columns) -> Prompt | None:
    """The prompt column, with Alpaca's `input` after it and its `history` before it."""
    main = columns.find("prompt", _names.PROMPT, ["conversations"], _names.VAGUE_PROMPT)
    if main is None:
        history = columns.find("history")
        return history.require if history else None
    extra = columns.find("input", ["context"]) if main.key in _names.PROMPT else None
    history = columns.find("history")

    def read(cells: Cells) -> Any:
        prompt = main.require(cells)
        if extra and (more := extra.text_or_empty(cells)).strip():
            prompt = f"{as_text(prompt, main.name)}\n\n{more}"
        if history and (earlier := history.get(cells)) and earlier != "[]":
            now = prompt if isinstance(prompt, list) else [turn("user", as_text(prompt, main.name))]
            return _earlier_turns(earlier) + now
        return prompt

    return read


def _earlier_turns(history: Any) -> list[Any]:
    if is_messages(history):
        return read_messages(history, "history")
    if not isinstance(history, list) or any(
        not isinstance(x, list) or len(x) != 2 for x in history
    ):
        raise SkipRow("history is neither messages nor a list of [question, answer]")
    return [
        turn(role, as_text(text, "history"))
        for exchange in history
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def find_answers(columns: Columns) -> tuple[Column, Column] | None:
    rejected = columns.find("rejected", _names.REJECTED)
    chosen = rejected and columns.find("chosen", _names.CHOSEN, _names.COMPLETION)
    return (chosen, rejected) if chosen and rejected else None


def answers_in(*answers: Column) -> Answers:
    return lambda cells: {column.name: column.require(cells) for column in answers}


def reader(columns: Columns, prompt: Prompt | None, answers: Answers) -> Reader:
    system = columns.find("system", _names.SYSTEM)
    keep_strings = columns.context.keep_strings

    def read(cells: Cells) -> Sample:
        found = answers(cells)
        try:
            asked = prompt(cells) if prompt else None
        except SkipRow:
            if not all(isinstance(answer, list) and len(answer) > 1 for answer in found.values()):
                raise
            asked = None  # Whole conversations bring their own.
        return make_sample(
            asked, found, system.text_or_empty(cells) if system else "", keep_strings
        )

    return read


def pair_reader(columns: Columns) -> Reader | None:
    """For any table with columns for a prompt and for both answers."""
    answers = find_answers(columns)
    prompt = answers and find_prompt(columns)
    return reader(columns, prompt, answers_in(*answers)) if answers and prompt else None


def require_sft(columns: Columns, what: str, other_remedy: str) -> None:
    if columns.context.needs_pairs and columns.obeys_overrides():
        raise columns.error(
            f"it holds {what}, but this loss needs a chosen and a rejected answer",
            f"To train on it as it is, add loss=sft. {other_remedy}".strip(),
        )
