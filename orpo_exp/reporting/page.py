"""`report.html`: one page that needs no network and runs no script."""

from itertools import chain, repeat
from pathlib import Path
from typing import Any

import jinja2

from orpo_exp.reporting import charts
from orpo_exp.reporting.findings import findings
from orpo_exp.reporting.ranking import Leaderboard, swept_value
from orpo_exp.reporting.runs import Run
from orpo_exp.storage.summary import Status

_CURVES = {
    "eval": {
        "pair_accuracy": "Accuracy",
        "log_odds_chosen": "Log-odds margin",
        "nll_loss": "NLL",
        "logps/chosen": "Chosen log-probability",
        "logps/rejected": "Rejected log-probability",
        "rewards/margins": "Reward margin",
        "classification_accuracy": "Classification accuracy",
        "answers/reward": "Judge's reward",
        "answers/stopped": "Answers that stop",
        "answers/looping": "Answers that loop",
        "answers/tokens": "Answers' tokens",
        "retain_nll": "NLL of the text to retain",
    },
    "train": {
        "rewards/chosen": "Chosen reward",
        "rewards/rejected": "Rejected reward",
        "rewards/margins": "Reward margin",
        "rewards/accuracies": "Reward accuracy",
        "log_odds_chosen": "Log-odds margin",
        "nll_loss": "NLL",
        "loss": "Loss",
        "grad_norm": "Gradient norm",
        "learning_rate": "Learning rate",
    },
}


def render(title: str, board: Leaderboard, is_sweep: bool) -> str:
    runs = [standing.run for standing in board.standings]
    # A diverged trial's values would flatten every other curve.
    shown = [run for run in runs if run.status != Status.DIVERGED] or runs
    colours = dict(zip(shown, chain(charts.COLOURS, repeat(charts.GREY)), strict=False))
    curves = {
        split: [
            (t, name, svg)
            for name, t in names.items()
            if (svg := charts.curves(colours, split, name))
        ]
        for split, names in _CURVES.items()
    }
    best = shown[0]
    return fill(
        "page.html",
        title=title,
        is_sweep=is_sweep,
        board=board,
        best=best,
        start=best.folder.evaluations().get(0, {}),
        colours=colours,
        curves=curves,
        findings=_by_title(runs),
        heat_map=charts.heat_map(board),
        histogram=charts.margin_histogram(best, colours[best]),
        worst=sorted(
            (line for line in best.after.values() if "prompt" in line),
            key=lambda line: line["logps/chosen"] - line["logps/rejected"],
        ),
        swept_value=swept_value,
    )


def fill(template: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(template).render(**values)


def _by_title(runs: list[Run]) -> dict[str, tuple[str, list[str]]]:
    """Each kind of finding once: its text for the best run that has it, and every such run."""
    found: dict[str, tuple[str, list[str]]] = {}
    for run in runs:
        for title, text in findings(run):
            found.setdefault(title, (text, []))[1].append(run.name)
    return found
