"""Did it get worse at anything? Each task, category and source, against the starting model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from orpo_exp.reporting import seeds
from orpo_exp.reporting.metric import Metric
from orpo_exp.reporting.runs import Evidence, Run
from orpo_exp.reporting.statistics import LEVEL, Estimate
from orpo_exp.storage.score_lines import CATEGORY


class Change(NamedTuple):
    name: str
    before: float
    after: float
    change: Estimate  # Paired, over the prompts or documents and the seeds.
    is_regression: bool

    def __str__(self) -> str:
        moved = "{:+.3f}, from {:+.3f} to {:+.3f}".format(*self.change)
        worse = ", which is worse by more than chance" if self.is_regression else ""
        return f"{self.name}: {self.before:.3f} before, {self.after:.3f} after ({moved}){worse}"


def changes(runs: Sequence[Run]) -> list[Change]:
    """Of one setting's seeds. The level of each test is divided by their number."""
    found, parts = [], list(_parts(runs[0]))
    for name, metric, sign, part in parts:
        values, sizes = metric.by_prompt([part(runs[0].start), *(part(run.end) for run in runs)])
        if values.size:
            before, after = values[:1], values[1:]
            old, new = (float(own.mean(axis=0).sum() / sizes.sum()) for own in (before, after))
            chance = seeds.chance_of_lead(-sign * after, -sign * before)
            moved = seeds.interval(after - before, sizes)
            found.append(Change(name, old, new, moved, chance < LEVEL / 2 / len(parts)))
    return found


def _parts(run: Run) -> Iterator[tuple[str, Metric, int, Callable[[Evidence], Evidence]]]:
    """Each one's name, its metric, 1 if higher is better, and what picks its evidence."""
    for name, task in run.end.tasks.items():
        yield name, Metric(name), task["sign"], lambda evidence: evidence
    if not run.step:
        return
    for title, column in (("categories", CATEGORY), ("sources", "file")):
        is_reported = any(name.startswith(f"{title}/") for name in run.held_out)
        labels = {str(line[column]) for line in run.after.values() if column in line}
        for label in sorted(labels) if is_reported else ():
            yield f"{title}/{label}", Metric(), 1, _having(column, label)


def _having(column: str, label: Any) -> Callable[[Evidence], Evidence]:
    def pick(evidence: Evidence) -> Evidence:
        pairs = {key: x for key, x in evidence.pairs.items() if str(x.get(column)) == label}
        return evidence._replace(pairs=pairs)

    return pick
