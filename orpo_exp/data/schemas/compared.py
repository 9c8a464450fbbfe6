"""Two answers, and a column that says which won or a score for each. Ties are skipped."""

import math
import re
from collections.abc import Callable
from typing import Any

from orpo_exp.data.rows import Cells, as_text, column_key
from orpo_exp.data.schemas import _names
from orpo_exp.data.schemas._columns import Column, Columns, Reader
from orpo_exp.data.schemas._prompts import answers_in, find_prompt, reader
from orpo_exp.data.turns import is_conversation
from orpo_exp.errors import SkipRow

_TIE = re.compile(r"tie|draw|equal|both|neither|none|same")
_SCORE_WORDS = ("score", "rating", "reward", "grade", "overallscore", "winnermodel", "winner")

Sides = tuple[Column, Column]
Marks = tuple[str, str]
Judge = Callable[[Cells], bool]  # Whether the first answer won.


def recognise(columns: Columns) -> Reader | None:
    found = _find_sides(columns)
    if found is None:
        return None
    sides, marks = found
    named_scores = "score_a" in columns.overrides or "score_b" in columns.overrides
    first_wins = None if named_scores else _by_winner(columns, sides, marks)
    first_wins = first_wins or _by_scores(columns, sides, marks)
    if first_wins is None:
        raise columns.error(
            f"no column says whether {sides[0].name} or {sides[1].name} is better",
            "Add data.columns.winner=COLUMN, or data.columns.score_a=COLUMN "
            "data.columns.score_b=COLUMN. If one side always wins, name it as "
            "data.columns.chosen and the other as data.columns.rejected.",
        )
    prompt = find_prompt(columns)
    if prompt is None and not columns.mostly(sides[0], is_conversation):
        raise columns.error("no column is the prompt", f"Add {columns.suggest_free('prompt')}.")

    def answers(cells: Cells) -> dict[str, Any]:
        return answers_in(*(sides if first_wins(cells) else sides[::-1]))(cells)

    return reader(columns, prompt, answers)


def _find_sides(columns: Columns) -> tuple[Sides, Marks] | None:
    for stem in _names.SIDE_STEMS:
        for marks in _names.SIDE_MARKS:
            if not all(stem + mark in columns.by_key for mark in marks):
                continue
            if sum(stem + mark in columns.by_key for mark in "abc0123") > 2:
                continue  # More than two answers: the user must say which to compare.
            first = columns.find("response_a", [stem + marks[0]])
            second = columns.find("response_b", [stem + marks[1]])
            if first and second:
                return (first, second), (first.key[-1], second.key[-1])
    first, second = columns.find("response_a"), columns.find("response_b")
    return ((first, second), (first.key[-1], second.key[-1])) if first and second else None


def _verdict(value: Any) -> str:
    text = as_text(value, "the winner").strip()
    if re.fullmatch(r"-?\d+([.,]\d+)?", text):
        return f"{float(text.replace(',', '.')):g}"
    return column_key(text)


def _by_winner(columns: Columns, sides: Sides, marks: Marks) -> Judge | None:
    winner = columns.find("winner", _names.WINNER, ["label", "labels"])
    if winner is None:
        return None
    stated = columns.context.settings.winner_values
    meanings = {_verdict(value): place == 0 for place, value in enumerate(stated)}
    if not stated:
        seen = {_verdict(text) for text in columns.context.distinct(winner)}
        meanings = _meanings(sides, marks, seen)
        unclear = [v for v in seen if v not in meanings and re.fullmatch(r"[-\d.]+|true|false", v)]
        if unclear:
            listed = ", ".join(sorted(seen)[:8])
            raise columns.error(
                f"the column {winner.name} holds {listed}, which could be read either way",
                f"Add 'data.winner_values=[X,Y]', where X means that {sides[0].name} won and Y "
                f"that {sides[1].name} did. Any other value is then a tie.",
            )

    def first_wins(cells: Cells) -> bool:
        value = winner.require(cells)
        verdict = _verdict(value)
        if verdict in meanings:
            return meanings[verdict]
        for side in sides:
            if verdict and value == side.get(cells):  # The winning text itself.
                return side is sides[0]
        if not verdict:
            raise SkipRow(f"{winner.name} is empty")
        if stated or _TIE.match(verdict):
            raise SkipRow("the two answers tie")
        raise SkipRow(f"{winner.name} is '{str(value)[:40]}', which names neither answer")

    return first_wins


def _meanings(sides: Sides, marks: Marks, seen: set[str]) -> dict[str, bool]:
    """Each way to name a side. A bare 0 or 1 names none, unless the columns are numbered so."""
    meanings: dict[str, bool] = {}
    for first, side, mark in zip((True, False), sides, marks, strict=True):
        words = ["a", "first", "left"] if first else ["b", "second", "right"]
        if marks[0] != marks[1] and set(marks) <= set("ab012"):
            words += [stem + mark for stem in ("", "model", *_names.SIDE_STEMS)]
        meanings |= dict.fromkeys([*words, side.key], first)
    if not marks[0].isdigit() and "2" in seen:
        meanings |= {"1": True, "2": False}
    return meanings


def _by_scores(columns: Columns, sides: Sides, marks: Marks) -> Judge | None:
    def find(role: str, side: Column, mark: str) -> Column | None:
        tiers = [
            [name for part in (mark, side.key) for name in (word + part, part + word)]
            for word in _SCORE_WORDS
        ]
        return columns.find(role, *tiers)

    first, second = find("score_a", sides[0], marks[0]), find("score_b", sides[1], marks[1])
    if first is None or second is None:
        return None

    def first_wins(cells: Cells) -> bool:
        scores = _score(first, cells), _score(second, cells)
        if scores[0] == scores[1]:
            raise SkipRow("the two answers tie")
        return scores[0] > scores[1]

    return first_wins


def _score(column: Column, cells: Cells) -> float:
    text = as_text(column.require(cells), column.name).strip().replace("\u2212", "-")
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise SkipRow(
            f"{column.name} is '{text}', where the comma could mark thousands or decimals"
        )
    try:
        score = float({"true": "1", "false": "0"}.get(text.lower(), text).replace(",", "."))
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise SkipRow(f"{column.name} is '{text[:40]}', not a finite number")
    return score
