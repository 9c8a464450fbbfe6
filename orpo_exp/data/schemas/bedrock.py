"""Amazon Bedrock's preferences: the last of `messages` has `candidates`, each with a label."""

from collections.abc import Mapping
from typing import Any

from orpo_exp.data.rows import Cells, column_key
from orpo_exp.data.schemas._columns import Columns, Reader
from orpo_exp.data.schemas._prompts import reader
from orpo_exp.errors import SkipRow


def recognise(columns: Columns) -> Reader | None:
    turns = columns.by_key.get("messages")
    if turns is None or not columns.mostly(turns, lambda value: bool(_candidates(value))):
        return None
    columns.take("conversation", turns)

    def answers(cells: Cells) -> dict[str, Any]:
        candidates = _candidates(turns.require(cells))
        by_label = {column_key(str(own.get("preferenceLabel"))): own for own in candidates}
        if len(candidates) != 2 or by_label.keys() != {"preferred", "nonpreferred"}:
            raise SkipRow("the last turn needs one preferred and one non-preferred candidate")
        return {
            f"the {label} candidate": {"role": "assistant", **by_label[column_key(label)]}
            for label in ("preferred", "non-preferred")
        }

    return reader(columns, lambda cells: turns.require(cells)[:-1], answers)


def _candidates(turns: Any) -> list[Mapping[str, Any]]:
    last = turns[-1] if isinstance(turns, list) and turns else None
    found = last.get("candidates") if isinstance(last, Mapping) else None
    return [own for own in found if isinstance(own, Mapping)] if isinstance(found, list) else []
