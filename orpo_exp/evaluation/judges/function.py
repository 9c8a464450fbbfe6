"""A user's own `f(prompt, answer) -> float`. It gets, by keyword, whatever else it names."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from orpo_exp import registry
from orpo_exp.data.prompts import last_user_turn
from orpo_exp.data.rows import column_key
from orpo_exp.errors import OrpoError, did_you_mean
from orpo_exp.evaluation.judges import Case, Judge, Score, from_main
from orpo_exp.parallel.watchdog import TimedOut, time_limit

_OURS = ("messages", "reasoning", "stopped")
_WHOLE_ROW = "row"  # Unless a column has that name.


class FunctionJudge(Judge):
    def __init__(self, name: str, timeout: float | None = None) -> None:
        self.setting, self.function = f"judge.name={name}", registry.resolve("judge.name", name)
        self.timeout = timeout
        self.named = {
            name: item.default is item.empty  # Whether it is required.
            for name, item in list(registry.parameters(self.function).items())[2:]
            if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)
        }
        if not registry.accepts(self.function, "prompt", "answer", **self.named):
            raise OrpoError(f"{self.setting} must take two strings: the prompt and the answer.")

    def cells_read(self, rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        found = list(map(self._cells, rows))
        for name, is_required in self.named.items():
            if is_required and name not in _OURS and not any(name in own for own in found):
                columns = list(dict.fromkeys(str(column) for row in rows for column in row))[:40]
                raise OrpoError(
                    f"{self.setting} takes '{name}', which is no column of the prompts. Those are: "
                    f"{', '.join(map(repr, columns))}.{did_you_mean(name, columns)} Name one of "
                    f"them, or of {', '.join((*_OURS, _WHOLE_ROW))}, or give it a default."
                )
        return found if any(found) else []

    def scores(self, cases: Sequence[Case]) -> Iterator[Score]:
        return from_main(map(self._score, cases), len(cases))

    def _cells(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A column called "Gold answer" goes to `gold_answer`."""
        by_key = {_WHOLE_ROW: dict(row)} | {column_key(str(name)): x for name, x in row.items()}
        return {
            name: row.get(name, by_key[column_key(name)])
            for name in self.named
            if name not in _OURS and column_key(name) in by_key
        }

    def _score(self, case: Case) -> Score:
        line = case.lines[0] if case.lines else {}
        offered: dict[str, Any] = {name: None for name, needed in self.named.items() if needed}
        offered |= self._cells(case.cells)
        offered["messages"] = [dict(turn) for turn in case.messages]
        offered |= {"reasoning": line.get("reasoning", ""), "stopped": line.get("stopped")}
        keywords = {name: value for name, value in offered.items() if name in self.named}
        try:
            with time_limit(self.timeout), registry.user_code(self.setting):
                value = self.function(last_user_turn(case.messages), case.answers[0], **keywords)
        except TimedOut:
            raise OrpoError(
                f"{self.setting} gave no verdict in {self.timeout:g} s. Mend it, or raise "
                "judge.timeout, and run again."
            ) from None
        if value is None:
            return None
        if isinstance(value, str) or not hasattr(value, "__float__") or np.ndim(value):
            raise OrpoError(
                f"{self.setting} returned a {type(value).__name__}. Return one number, "
                "or None for no verdict."
            )
        return float(value) if math.isfinite(value) else None
