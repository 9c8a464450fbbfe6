"""The report's charts, drawn by Matplotlib as SVG, so that the page needs no script."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from orpo_exp.reporting import statistics
from orpo_exp.reporting.ranking import Leaderboard
from orpo_exp.reporting.runs import Run, logps
from orpo_exp.storage.summary import Status

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then some more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#7a7a2e")
GREY = "#9aa3ad"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "orpo-exp",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c3c9d0",
    "axes.labelcolor": "#56606b",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "xtick.color": "#56606b",
    "ytick.color": "#56606b",
    "grid.color": "#edf0f3",
    "legend.frameon": False,
}
_MOST_POINTS = 200
_MOST_CELLS = 6  # Along a heat map's side. A search has more values, and gets dots instead.


@contextmanager
def _axes(drawn: list[str], size: tuple[float, float] = (3.6, 2.3)) -> Iterator[Any]:
    """Appends the SVG to `drawn`."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure, text = Figure(size), io.StringIO()
        left, bottom = 0.62 / size[0], 0.42 / size[1]
        yield figure.add_axes((left, bottom, 0.97 - left, 0.97 - bottom))
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    drawn.append(text.getvalue()[text.getvalue().index("<svg") :])


def curves(colours: Mapping[Run, str], split: str, name: str) -> str | None:
    """One metric of every run. The first is drawn on top."""
    lines = [(points, c) for run, c in colours.items() if len(points := run.curve(split, name))]
    if not lines:
        return None
    drawn: list[str] = []
    with _axes(drawn) as axes:
        for points, colour in reversed(lines):
            parts = np.array_split(points, min(len(points), _MOST_POINTS))
            marker = "o" if len(points) <= 12 else None
            axes.plot(
                *np.array([p.mean(axis=0) for p in parts]).T,
                color=colour,
                marker=marker,
                ms=3,
                lw=1.5,
            )
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5))
        if "accurac" in name:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        elif name == "learning_rate":
            axes.yaxis.set_major_formatter("{x:.1e}")
        axes.grid(axis="y")
        axes.set_xlabel("step", labelpad=1)
    return drawn[0]


def margin_histogram(run: Run, colour: str) -> str | None:
    if not run.after:
        return None
    before, after = (statistics.margins(logps(pairs)) for pairs in (run.before, run.after))
    edges = np.histogram_bin_edges(np.concatenate([before, after]), min(30, 6 + len(after) // 4))
    drawn: list[str] = []
    with _axes(drawn, (5.4, 3.0)) as axes:
        axes.hist(before, edges, color=GREY, alpha=0.5, label="before", histtype="stepfilled")
        axes.hist(after, edges, color=colour, lw=2, label="after", histtype="step")
        axes.axvline(0, color="#1c2430", lw=0.8, ls=":")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.set(xlabel="log odds of chosen over rejected", ylabel="pairs")
        axes.legend()
    return drawn[0]


def heat_map(board: Leaderboard) -> str | None:
    """Accuracy by beta and learning rate: the best, where several trials share both."""
    best: dict[tuple[float, float], float] = {}
    for standing in board.standings:
        config, accuracy = standing.run.config, standing.accuracy
        if config and (accuracy or standing.run.status == Status.DIVERGED):
            point = (config["optim.lr"], config["loss.beta"])
            best.setdefault(point, accuracy.value if accuracy else np.nan)
    if len(best) < 2 or np.isnan(list(best.values())).all():
        return None
    rates, betas = (sorted(set(values)) for values in zip(*best, strict=True))
    low, high = np.nanmin(list(best.values())), np.nanmax(list(best.values()))
    shades = {"cmap": "Blues", "vmin": low - 0.03, "vmax": high + 0.01}
    drawn: list[str] = []
    with _axes(drawn, (5.4, 3.0)) as axes:
        places: Any = list(best)
        if max(len(rates), len(betas)) > _MOST_CELLS:
            axes.scatter(*zip(*places, strict=True), s=620, c=list(best.values()), **shades)
            axes.set(xscale="log" if rates[0] else "linear", yscale="log" if betas[0] else "linear")
            axes.margins(0.12)
        else:
            cells = [[best.get((rate, beta), np.nan) for rate in rates] for beta in betas]
            # From centres alone, Matplotlib would give a lone row or column no thickness.
            edges = (np.arange(len(values) + 1) - 0.5 for values in (rates, betas))
            axes.pcolormesh(*edges, cells, edgecolors="white", **shades)
            axes.set_xticks(range(len(rates)), [f"{rate:g}" for rate in rates])
            axes.set_yticks(range(len(betas)), [f"{beta:g}" for beta in betas])
            axes.spines[:].set_visible(False)
            places = [(rates.index(rate), betas.index(beta)) for rate, beta in places]
        for place, value in zip(places, best.values(), strict=True):
            is_dark = value - shades["vmin"] > 0.55 * (high - low + 0.04)
            text = "diverged" if np.isnan(value) else f"{value:.1%}"
            axes.text(
                *place, text, ha="center", va="center", size=8, c="w" if is_dark else "#1c2430"
            )
        axes.set(xlabel="learning rate", ylabel="λ (loss.beta)")
    return drawn[0]
