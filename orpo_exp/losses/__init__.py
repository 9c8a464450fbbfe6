"""Losses: pure functions from per-pair scores to a loss and its metrics.

A loss is one module here, named as its preset in `conf/loss/`. It defines

    NEEDS_PAIRS: bool
    NEEDS_REFERENCE, NEEDS_POSITIVE_BETA: bool           # False if left out
    def loss(scores, totals, *, beta, ...) -> Metrics    # with the key "loss"

Its keyword arguments are its preset's keys. Every value that it returns is these scores' *share*
of the step's figure: a sum over them, divided by a count in `totals`. Shares then simply add up.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from orpo_exp.batch import Metrics, Scores, Totals
from orpo_exp.errors import OrpoError
from orpo_exp.losses._shares import pair_metrics
from orpo_exp.plugins import load_plugin

__all__ = ["LossConfig", "loss_shares", "pair_metrics"]


@dataclass(frozen=True)
class LossConfig:
    """`nll_scope` is "sequence" (prompt and answer, as TRL) or "response" (the answer alone)."""

    nll_scope: str = "sequence"
    _: KW_ONLY
    name: str = "orpo"
    options: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.nll_scope not in ("sequence", "response"):
            raise OrpoError(f"nll_scope is {self.nll_scope!r}. Use 'sequence' or 'response'.")

    @property
    def scores_prompt(self) -> bool:
        return self.nll_scope == "sequence"

    @property
    def needs_pairs(self) -> bool:
        return load_plugin(__name__, self.name).NEEDS_PAIRS

    @property
    def needs_reference(self) -> bool:
        return getattr(load_plugin(__name__, self.name), "NEEDS_REFERENCE", False)


def loss_shares(config: LossConfig, scores: Scores, totals: Totals, beta: Any) -> Metrics:
    return load_plugin(__name__, config.name).loss(scores, totals, beta=beta, **config.options)
