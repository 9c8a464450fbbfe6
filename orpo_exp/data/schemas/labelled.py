"""Labelled text: the label is the chosen answer, and a seeded wrong label the rejected one."""

import unicodedata

import xxhash

from orpo_exp.data.rows import Cells, Sample, as_text
from orpo_exp.data.schemas import _names
from orpo_exp.data.schemas._columns import Column, Columns, Reader
from orpo_exp.errors import SkipRow

_PAIR_COLUMNS = {*_names.CHOSEN, *_names.REJECTED, "role"}


def recognise(columns: Columns) -> Reader | None:
    if "label" not in columns.overrides and columns.by_key.keys() & _PAIR_COLUMNS:
        return None  # A file of pairs that lacks a column is not labelled text.
    label = columns.find("label", _names.LABEL, ["target"])
    spelled_out = columns.by_key.get("labeltext") or columns.by_key.get("labelname")
    if spelled_out and "label" not in columns.overrides:
        label = columns.take("label", spelled_out)
    text = columns.find("text", _names.TEXT, ["prompt", "input", *_names.PROMPT])
    is_meant = "label" in columns.overrides or (label and label.key.startswith("label"))
    if text and not is_meant and not columns.context.needs_pairs:
        return None  # Texts to learn from, with some facts about them.
    text = text or _only(columns, "text", [c for c in columns.free() if _is_prose(columns, c)])
    label = label or _only(columns, "label", [c for c in columns.free() if _repeats(columns, c)])
    if text is None or label is None:
        return None
    if "text" not in columns.overrides and sum(_is_prose(columns, c) for c in columns.free()) > 1:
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
        if keep_strings:
            return Sample(prompt + "\n", right.strip(), wrong, label=_meaning(right))
        return Sample(prompt, right.strip(), wrong, is_chat=True, label=_meaning(right))

    return read


def _meaning(text: str) -> str:
    """Spellings such as "Billing" and "billing." are one label, never set against each other."""
    return unicodedata.normalize("NFKC", text).casefold().strip().removesuffix(".")


def _only(columns: Columns, role: str, candidates: list[Column]) -> Column | None:
    return columns.take(role, candidates[0]) if len(candidates) == 1 else None


def _is_prose(columns: Columns, column: Column) -> bool:
    texts = columns.texts(column)
    has_words = 2 * sum(len(text.split()) > 1 or not text.isascii() for text in texts) > len(texts)
    return has_words and not _repeats(columns, column)


def _repeats(columns: Columns, column: Column) -> bool:
    """A few short values, again and again."""
    texts = columns.texts(column)
    different = set(texts)
    is_short = all(len(text.split()) <= 4 for text in different)
    return is_short and 2 <= len(different) <= len(texts) * 0.6
