"""Labelled text: the label is the chosen answer, and a seeded wrong label the rejected one."""

import re
import unicodedata
from typing import Any

import xxhash

from orpo_exp.data.rows import Answer, Cells, Sample, as_structure, as_text
from orpo_exp.data.schemas import _names
from orpo_exp.data.schemas._columns import Column, Columns, Reader
from orpo_exp.errors import SkipRow

_PAIR_COLUMNS = {*_names.CHOSEN, *_names.REJECTED, "role"}


def recognise(columns: Columns) -> Reader | None:
    if "label" not in columns.overrides and has_unread_answers(columns):
        return None  # It is preferences in a shape that we don't know, or that lack a column.
    label = columns.find("label", _names.LABEL, ["target"])
    spelled_out = columns.by_key.get("labeltext") or columns.by_key.get("labelname")
    if spelled_out and "label" not in columns.overrides:
        label = columns.take("label", spelled_out)
    text = columns.find("text", _names.TEXT, ["prompt", "input", *_names.PROMPT])
    is_meant = "label" in columns.overrides or (label and label.key.startswith("label"))
    if text and not is_meant and not columns.context.needs_pairs:
        return None  # Texts to learn from, with some facts about them.
    text = text or _only(columns, "text", [c for c in columns.free() if columns.is_prose(c)])
    label = label or _only(columns, "label", [c for c in columns.free() if columns.repeats(c)])
    if text is None or label is None:
        return None
    if "text" not in columns.overrides and sum(map(columns.is_prose, columns.free())) > 1:
        return None  # Probably two answers and a verdict, under names that we don't know.

    labels = {_meaning(name): name for name in reversed(columns.context.distinct(label))}
    if len(labels) < 2:
        raise columns.error(
            f"the column {label.name} has {len(labels)} different labels, and a pair needs two",
            "Add rows with another label, or name the right column with data.columns.label.",
        )
    ranks = {key: rank for rank, key in enumerate(sorted(labels))}
    spellings = [labels[key] for key in ranks]
    seed = columns.context.settings.label_seed % 2**64
    keep_strings = columns.context.keep_strings

    def read(cells: Cells) -> Sample:
        prompt, right = (as_text(column.require(cells), column.name) for column in (text, label))
        for column, value in ((text, prompt), (label, right)):
            if not value.strip():
                raise SkipRow(f"{column.name} is empty")
        draw = xxhash.xxh3_64_intdigest(_meaning(prompt).encode(errors="replace"), seed) % (
            len(ranks) - 1
        )
        wrong = spellings[(ranks[_meaning(right)] + 1 + draw) % len(ranks)]
        answers = (Answer(right.strip()), Answer(wrong))
        if keep_strings:
            return Sample(prompt + "\n", answers, label=_meaning(right))
        return Sample(prompt, answers, is_chat=True, label=_meaning(right))

    return read


def _meaning(text: str) -> str:
    """Spellings such as "Billing" and "billing." are one label, never set against each other."""
    return unicodedata.normalize("NFKC", text).casefold().strip().removesuffix(".")


def _only(columns: Columns, role: str, candidates: list[Column]) -> Column | None:
    return columns.take(role, candidates[0]) if len(candidates) == 1 else None


def has_unread_answers(columns: Columns) -> bool:
    return any(_holds_answers(columns, column) for column in columns.free())


def _holds_answers(columns: Columns, column: Column) -> bool:
    if column.key in _PAIR_COLUMNS or re.search("chosen|rejected", column.key):
        return True
    if re.search("response|answer|completion|generation|reply", column.key):
        return columns.could_be_answers(column) and sum(map(columns.is_prose, columns.free())) > 1
    return columns.mostly(column, lambda value: _count_sentences(as_structure(value), 0) > 1)


def _count_sentences(value: Any, depth: int) -> int:
    """Inside lists."""
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return sum(_count_sentences(item, depth + isinstance(value, list)) for item in items)
    return (
        bool(depth) and isinstance(value, str) and (len(value.split()) > 3 or value.endswith("."))
    )
