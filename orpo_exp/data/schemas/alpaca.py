"""Alpaca: `instruction`, `input` and `history`, with two answer columns or two `output`s."""

from typing import Any

from orpo_exp.data.rows import Cells
from orpo_exp.data.schemas._columns import Columns, Reader
from orpo_exp.data.schemas._prompts import find_prompt, pair_reader, reader
from orpo_exp.errors import SkipRow


def _is_two_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(v, str) for v in value)


def recognise(columns: Columns) -> Reader | None:
    if "instruction" not in columns.by_key or "prompt" in columns.by_key:
        return None
    output = columns.by_key.get("output")
    if output is None or not columns.mostly(output, _is_two_texts):
        return pair_reader(columns)

    def answers(cells: Cells) -> dict[str, Any]:
        if not _is_two_texts(both := output.require(cells)):
            raise SkipRow("output is not [chosen, rejected]")
        return {"the first output": both[0], "the second output": both[1]}

    columns.take("chosen then rejected", output)
    return reader(columns, find_prompt(columns), answers)
