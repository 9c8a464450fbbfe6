"""Supervised fine-tuning: the likelihood of the chosen answers, or of plain text."""

from orpo_exp.losses._terms import Number, nll
from orpo_exp.types import Metrics, Scores, Totals

NEEDS_PAIRS = False


def loss(scores: Scores, totals: Totals, *, beta: Number) -> Metrics:
    del beta  # Accepted, so that one command or sweep can switch between losses.
    return {"loss": nll(scores, totals)}
