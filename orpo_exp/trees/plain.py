"""An example as plain values, for JSON, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from orpo_exp.trees.example import IS_GOOD, MAX_ANSWERS, RANK, RATING, ROOT, Example, Role, Span


def outline(example: Example) -> dict[str, Any]:
    """All but the ids. Each span is [its length, its parent, its role, its weight]."""
    spans = [[len(s.ids), s.parent, s.role.name.lower(), s.weight] for s in example.spans]
    return {"spans": spans, "columns": example.columns, "answer_columns": example.answer_columns}


def from_outline(found: Mapping[str, Any], ids: np.ndarray) -> Example:
    """`ids` has the tokens of each span in turn."""
    spans, at = [], 0
    for length, parent, role, weight in found["spans"]:
        spans.append(Span(ids[at : at + length], parent, Role[role.upper()], weight))
        at += length
    context = tuple(span for span in spans if span.role != Role.ANSWER)
    return Example(context, tuple(spans[len(context) :]), found["columns"], found["answer_columns"])


def checked(example: Example) -> Example:
    """For one that a user's file gave. It raises `ValueError` unless that is a sound tree."""
    context, answers = example.context, example.answers
    ends = {answer.parent for answer in answers}
    numbers = [
        *example.columns.values(),
        *(x for own in example.answer_columns.values() for x in own),
    ]
    is_sound = (
        0 < len(answers) <= MAX_ANSWERS
        and all(answer.role == Role.ANSWER for answer in answers)
        and len(ends) == 1
        and ends.pop() in range(len(context))
        and all(s.parent in range(ROOT, place) for place, s in enumerate(context))
        and all(s.ids.ndim == 1 and len(s.ids) and 0 <= s.weight < np.inf for s in example.spans)
        and example.answer_columns.keys() <= {RANK, RATING, IS_GOOD}
        and all(len(own) == len(answers) for own in example.answer_columns.values())
        and np.isfinite(numbers).all()
        and example.weight > 0
    )
    if not is_sound:
        raise ValueError("The spans and columns don't make an example.")
    return example
