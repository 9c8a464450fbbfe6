"""The lines of a file of answers, and whether a model that wrote them is broken."""

import math
from collections.abc import Callable, Sequence
from typing import Any

Line = dict[str, Any]

SOUND = "answers/sound"  # An evaluation's metric: 1 unless its answers have a fault, and then 0.
# Rises in the share of the answers. One that is cut off may only be long, so those need more.
_CLEAR_RISES = {"loop": 0.1, "are empty": 0.1, "don't stop": 0.2}
_UNMISTAKABLE_RISE = 0.5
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

    A clear rise must also pass a one-sided sign test, and an unmistakable one needs none.
    """
    found, count = [], min(len(before), len(after))
    for fault, has_it in _FAULTS.items() if count else ():
        both = [(bool(has_it(a)), bool(has_it(b))) for a, b in zip(before, after, strict=False)]
        worse, better = both.count((False, True)), both.count((True, False))
        changed, rise = worse + better, (worse - better) / count
        chance = sum(math.comb(changed, n) for n in range(better + 1)) / 2**changed
        if rise >= _UNMISTAKABLE_RISE or (rise >= _CLEAR_RISES[fault] and chance < _LEVEL):
            old, new = (sum(side) / count for side in zip(*both, strict=True))
            found.append(f"{new:.0%} of its answers {fault}, against {old:.0%} at the start")
    return found
