"""Successive halving: where trials pause, and which go on. It looks at results alone."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from orpo_exp.errors import OrpoError
from orpo_exp.reporting.metric import Metric
from orpo_exp.reporting.verdict import cannot_rank
from orpo_exp.storage.answer_lines import SOUND
from orpo_exp.storage.summary import Status, Summary

Merit = tuple[float, ...]

_EARLIEST = 16  # No rung comes before this part of the steps, when warm-up hides most differences.


class Rung(NamedTuple):
    share: str  # Of a trial's steps, such as "1/9".
    places: int  # How many settings go on from it.


def rungs(settings: int, factor: int | None) -> list[Rung]:
    places: list[int] = []
    while factor and settings > 1 and (not places or factor ** (len(places) + 1) <= _EARLIEST):
        places.append(settings := -(-settings // factor))
    return [Rung(f"1/{(factor or 1) ** (len(places) - at)}", n) for at, n in enumerate(places)]


def merit(seeds: Sequence[Summary], share: str | None, metric: Metric) -> Merit | None:
    """At a rung or at the end: whether a setting is sound, and then its means. None if a trial of
    it has no score there."""
    found, is_sound = [], True
    for summary in seeds:
        metrics = summary.rungs.get(share or "")
        if metrics is None and summary.status == Status.FINISHED:
            metrics = summary.eval
        is_unknown = metrics and not {metric.name, "answers/unjudged"} & metrics.keys()
        if is_unknown and summary.status == Status.PAUSED:
            raise OrpoError(cannot_rank(metric.name, metrics or {}))
        if (own := metric.merit(metrics or {})) is None:
            return None
        found.append(own)
        is_sound &= bool((metrics or {}).get(SOUND, 1))
    return is_sound, *map(fmean, zip(*found, strict=True))


def losers(settings: Sequence[Sequence[Summary]], rung: Rung, metric: Metric) -> list[int]:
    """Their places in `settings`. More settings can only add to them, so they can go at once.

    A setting that had finished before it met this rung costs nothing more, and takes no place.
    """
    merits = {
        at: merit(seeds, rung.share, metric)
        for at, seeds in enumerate(settings)
        if not all(s.status == Status.FINISHED and rung.share not in s.rungs for s in seeds)
    }
    scored = {at: found for at, found in merits.items() if found is not None}
    ahead = sorted(scored, key=scored.__getitem__, reverse=True)[: rung.places]
    return [at for at in merits if at not in ahead]
