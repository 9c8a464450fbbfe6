"""Pairs that are already token ids: our own `examples.jsonl`, or what other trainers prepare."""

import re
from typing import Any

from orpo_exp.data.rows import Cells, TokenSample, shared_length
from orpo_exp.data.schemas._columns import Column, Columns, Reader
from orpo_exp.data.schemas._prompts import find_stopped, require_sft
from orpo_exp.errors import SkipRow


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(re.fullmatch(r"-?\d+", str(item)) for item in value[:8])


def _find(columns: Columns, role: str) -> Column | None:
    """Text often stands beside its ids. A cell of a CSV file counts only under a name for ids."""
    for suffix in ("ids", "inputids", "tokenids", "tokens"):
        column = None if role in columns.overrides else columns.by_key.get(role + suffix)
        if column and (not columns.values(column) or columns.mostly(column, _spells_ids)):
            return columns.take(role, column)
    column = columns.find(role)
    return column if column and columns.mostly(column, _is_ids) else None


def _spells_ids(value: Any) -> bool:
    return _is_ids(value) or (isinstance(value, str) and value.startswith("["))


def _ids(column: Column, cells: Cells) -> list[int]:
    value = column.require(cells)
    items = re.findall(r"[^\s,\[\]]+", value) if isinstance(value, str) else value
    try:
        return [int(str(item)) for item in items]
    except (TypeError, ValueError):
        raise SkipRow(f"{column.name} is not a list of token ids") from None


def recognise(columns: Columns) -> Reader | None:
    chosen = _find(columns, "chosen")
    if chosen is None:
        return None
    rejected, prompt = _find(columns, "rejected"), _find(columns, "prompt")
    if prompt is None:
        columns.taken.pop("prompt", None)  # It is text, if it is there.
    if rejected is None or not columns.values(rejected):
        require_sft(columns, "one answer a row")
    labels = columns.find("chosen_labels")
    whole = labels is not None or prompt is None or chosen.key.endswith("inputids")

    stopped = find_stopped(columns)

    def sequence(column: Column, cells: Cells) -> list[int]:
        ids = _ids(column, cells)
        mask = columns.by_key.get(column.key.removesuffix("inputids") + "attentionmask")
        if mask is None or len(kept := _ids(mask, cells)) != len(ids):
            return ids
        return [token for token, is_real in zip(ids, kept, strict=True) if is_real]

    def read(cells: Cells) -> TokenSample:
        answers = [sequence(chosen, cells)]
        if rejected and (columns.context.needs_pairs or rejected.get(cells)):
            answers.append(sequence(rejected, cells))
        start = sequence(prompt, cells) if prompt else []
        if prompt is None and len(answers) > 1:
            start = answers[0][: shared_length(*answers)]
            if labels:  # They mark the prompt, so the answers may begin alike.
                marks = _ids(labels, cells)
                start = start[: next((i for i, mark in enumerate(marks) if mark >= 0), 0)]
        if whole and all(answer[: len(start)] == start for answer in answers):
            answers = [answer[len(start) :] for answer in answers]
        return TokenSample(
            start, answers[0], answers[1] if len(answers) > 1 else None, stopped(cells)
        )

    return read
