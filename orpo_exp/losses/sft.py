"""Supervised fine-tuning: the likelihood of the chosen answers, or of plain text."""

from orpo_exp.losses._shares import chosen_metrics
from orpo_exp.types import Array, Metrics, Scores, Totals

NEEDS_PAIRS = False


def loss(scores: Scores, totals: Totals, *, beta: "float | Array") -> Metrics:
    del beta  # Accepted, so that one command or sweep can switch between losses.
    metrics = chosen_metrics(scores, totals)
    return {"loss": metrics["nll_loss"], **metrics}
