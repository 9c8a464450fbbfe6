"""A user's own `f(prompt, answer) -> float`."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from orpo_exp import registry
from orpo_exp.data.prompts import last_user_turn
from orpo_exp.errors import OrpoError
from orpo_exp.evaluation.judges import Case, Judge, Score, from_main


class FunctionJudge(Judge):
    def __init__(self, name: str) -> None:
        self.setting, self.function = f"judge.name={name}", registry.resolve("judge.name", name)
        if not registry.accepts(self.function, "prompt", "answer"):
            raise OrpoError(f"{self.setting} must take two strings: the prompt and the answer.")

    def scores(self, cases: Sequence[Case]) -> Iterator[Score]:
        return from_main(map(self._score, cases), len(cases))

    def _score(self, case: Case) -> Score:
        with registry.user_code(self.setting):
            value = self.function(last_user_turn(case.messages), case.answers[0])
        if value is None:
            return None
        if isinstance(value, str) or not hasattr(value, "__float__") or np.ndim(value):
            raise OrpoError(
                f"{self.setting} returned a {type(value).__name__}. Return one number, "
                "or None for no verdict."
            )
        return float(value) if math.isfinite(value) else None
