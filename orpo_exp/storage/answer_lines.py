"""The lines of a file of answers, and whether a model that wrote them is broken."""

import math
from collections.abc import Callable, Sequence
from typing import Any

Line = dict[str, Any]

SOUND = "answers/sound"  # An evaluation's metric: 1 unless its answers have a fault, and then 0.
_CLEAR_RISE, _UNMISTAKABLE_RISE = 0.2, 0.5  # In the share of the answers.
_LEVEL = 0.05


def final_answer(line: Line) -> str:
    """What a judge is shown: the answer without its reasoning."""
    return line["final_answer" if "final_answer" in line else "answer"]


_FAULTS: dict[str, Callable[[Line], Any]] = {
    "loop": lambda line: line.get("looping"),
    "are empty": lambda line: not final_answer(line).strip(),
    "don't stop": lambda line: not line.get("stopped", line.get("ended", True)),
}


def faults(before: Sequence[Line], after: Sequence[Line]) -> list[str]:
    """The ways in which answers are clearly worse than the start's to the same prompts.

    A rise of 20 points must also pass a one-sided sign test, and one of 50 needs none.
    """
    found, count = [], min(len(before), len(after))
    for fault, has_it in _FAULTS.items() if count else ():
        both = [(bool(has_it(a)), bool(has_it(b))) for a, b in zip(before, after, strict=False)]
        worse, better = both.count((False, True)), both.count((True, False))
        changed, rise = worse + better, (worse - better) / count
        chance = sum(math.comb(changed, n) for n in range(better + 1)) / 2**changed
        if rise >= _UNMISTAKABLE_RISE or (rise >= _CLEAR_RISE and chance < _LEVEL):
            old, new = (sum(side) / count for side in zip(*both, strict=True))
            found.append(f"{new:.0%} of its answers {fault}, against {old:.0%} at the start")
    return found
