"""`report.html`: one page that needs no network."""

from itertools import chain, repeat
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from orpo_exp.reporting import charts
from orpo_exp.reporting.findings import findings
from orpo_exp.reporting.ranking import Leaderboard
from orpo_exp.reporting.runs import Run
from orpo_exp.reporting.tables import swept_value
from orpo_exp.reporting.verdict import notes, verdict
from orpo_exp.storage.summary import Status

_COMPARED = 3  # The settings whose answers stand side by side.
_CURVES = {
    "eval": {
        "pair_accuracy": "Accuracy",
        "log_odds_chosen": "Log-odds margin",
        "nll_loss": "NLL",
        "logps/chosen": "Chosen log-probability",
        "logps/rejected": "Rejected log-probability",
        "rewards/margins": "Reward margin",
        "kl": "KL from the reference",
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
        "kl": "KL from the reference",
        "log_odds_chosen": "Log-odds margin",
        "nll_loss": "NLL",
        "loss": "Loss",
        "grad_norm": "Gradient norm",
        "learning_rate": "Learning rate",
    },
}


def render(title: str, board: Leaderboard, kind: str, has_charts: bool) -> str:
    """`kind` is what the folder holds: a "run", a "sweep", or a "folder" of separate runs."""
    runs = [standing.run for standing in board.standings]
    # A diverged trial's values would flatten every other curve.
    shown = [run for run in runs if run.status != Status.DIVERGED] or runs
    palette, colours = chain(charts.COLOURS, repeat(charts.GREY)), dict[Run, str]()
    for setting, colour in zip(board.settings, palette, strict=False):
        colours |= {s.run: colour for s in setting.standings if s.run in shown}
    shown = list(colours)
    best, figures = shown[0], {}
    if has_charts:
        figures = {
            f"{split}/{name}": charts.curves(shown, split, name)
            for split, names in _CURVES.items()
            for name in names
        }
        figures["heat_map"] = charts.heat_map(board)
        figures["histogram"] = charts.margin_histogram(best, colours[best])
    figures = {name: figure for name, figure in figures.items() if figure}
    top = [setting.standings[0].run for setting in board.settings if setting.standings[0].rank]
    return fill(
        "page.html",
        title=title,
        kind=kind,
        has_charts=has_charts,
        is_sweep=kind != "run",
        board=board,
        verdict=verdict(board) if board.winner or kind != "run" else None,
        notes=notes(board),
        best=best,
        held=best.summary.split.evaluated.replace(" ", "-").capitalize(),
        start=best.start.metrics,
        colours=colours,
        titles=_CURVES,
        figures=figures,
        traces=[_trace(run, colours[run]) for run in shown],
        scripts=charts.scripts() if figures else None,
        links={run: link for run in runs if kind != "run" and (link := _link(run))},
        findings=_by_title(runs),
        answers=_side_by_side(top[:_COMPARED] or [best]),
        worst=sorted(
            (line for line in best.after.values() if "prompt" in line),
            key=lambda line: line["logps/chosen"] - line["logps/rejected"],
        ),
        categories=_categories(best),
        swept_value=swept_value,
    )


def _categories(run: Run) -> list[tuple[str, float | None, float]]:
    """Each one's name, and its accuracy before and after."""
    return [
        (name.partition("/")[2].removesuffix("/pair_accuracy"), run.start.metrics.get(name), value)
        for name, value in run.held_out.items()
        if name.startswith("categories/") and name.endswith("/pair_accuracy") and value is not None
    ]


def _trace(run: Run, colour: str) -> dict[str, Any]:
    lines = [run.name, *(f"{key}={swept_value(run, key)}" for key in run.swept)]
    about = {"colour": colour, "is_pruned": run.status == Status.PRUNED}
    return about | {"name": run.name, "lines": lines}


def _link(run: Run) -> str | None:
    found = (name for name in ("report.html", "summary.json") if (run.folder.path / name).exists())
    return next((f"./{quote(run.name)}/{name}" for name in found), None)


def _side_by_side(runs: list[Run]) -> dict[str, Any]:
    """For each of the first run's prompts: it, the starting model's answer, and each run's."""
    runs = [run for run in runs if run.samples]
    said = [{(x.get("row"), x["prompt"]): x["answer"] for x in run.samples} for run in runs]
    rows = [
        (x["prompt"], [x["before"], *(own.get((x.get("row"), x["prompt"])) for own in said)])
        for run in runs[:1]
        for x in run.samples
    ]
    return {"runs": runs, "rows": rows}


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
