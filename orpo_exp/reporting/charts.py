"""The report's charts, as figures for Plotly's script. `charts.js` draws them."""

import base64
import gzip
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orpo_exp.reporting.metric import Metric
from orpo_exp.reporting.ranking import Leaderboard
from orpo_exp.reporting.runs import Run, logps
from orpo_exp.storage.score_lines import log_odds
from orpo_exp.storage.summary import Status

Figure = dict[str, Any]

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then some more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#7a7a2e")
GREY = "#9aa3ad"
_MOST_POINTS = 15_000  # In one chart. Beyond that, a point is the mean of several steps.
_MOST_CELLS = 6  # Along a heat map's side. A search has more values, and gets dots instead.
_BLUES = [[0, "#eef5fb"], [1, "#4a9bd1"]]


class Scripts(NamedTuple):
    ours: str
    library: str  # Compressed to a third, in base64.
    policy: str  # Lets a browser run these two, and no other script.


@cache
def scripts() -> Scripts:
    files = (Path(__file__).with_name(name) for name in ("tables.js", "charts.js"))
    ours = b"\n".join(file.read_bytes() for file in files).replace(b"\r", b"")
    library = (resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    digests = (base64.b64encode(hashlib.sha256(text).digest()).decode() for text in (ours, library))
    packed = base64.b64encode(gzip.compress(library, 6, mtime=0)).decode()
    return Scripts(ours.decode(), packed, " ".join(f"'sha256-{digest}'" for digest in digests))


def curves(settings: Sequence[Sequence[Run]], split: str, name: str) -> Figure | None:
    """One metric's mean over each setting's seeds. A trace's `meta` is its setting's place."""
    traces = []
    for place, runs in enumerate(settings):
        each = [dict(run.curve(split, name).tolist()) for run in runs]
        if not (steps := sorted({step for own in each for step in own})):
            continue
        values = np.array([[own.get(step, np.nan) for step in steps] for own in each])
        starts = np.arange(0, len(steps), -(-len(steps) * len(settings) // _MOST_POINTS))
        sizes = np.diff([*starts, len(steps)])
        mean, low, high = (
            _short(np.add.reduceat(over_seeds(values, axis=0), starts) / sizes)
            for over_seeds in (np.nanmean, np.nanmin, np.nanmax)
        )
        ends = np.array(steps, int)[starts + sizes - 1].tolist()
        mode = "lines+markers" if len(ends) <= 12 else "lines"
        band = {"low": low, "high": high} if len(runs) > 1 else {}
        traces.append(
            {"meta": place, "x": ends, "y": mean, "mode": mode, "of": int(sizes[0])} | band
        )
    if not traces:
        return None
    form = {"tickformat": ".0%", "hoverformat": ".1%"} if Metric(name).is_share else {}
    layout = {"xaxis": {"title": {"text": "step"}}, "yaxis": {"hoverformat": ".4~g"} | form}
    # The best is drawn last, and so on top.
    return {"data": traces[::-1], "layout": layout, "smooths": split == "train"}


def _short(values: np.ndarray) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def margin_histogram(run: Run, colour: str) -> Figure | None:
    if not run.after:
        return None
    before, after = (log_odds(logps(pairs)) for pairs in (run.before, run.after))
    edges = np.histogram_bin_edges(np.concatenate([before, after]), min(30, 6 + len(after) // 4))
    bars = {"type": "bar", "x": _short((edges[1:] + edges[:-1]) / 2), "opacity": 0.6}
    bars |= {"hovertemplate": "%{y} pairs near %{x:.2f}"}
    traces = [
        bars | {"name": name, "y": np.histogram(x, edges)[0].tolist(), "marker": {"color": shade}}
        for name, x, shade in (("before", before, GREY), ("after", after, colour))
    ]
    layout = _titles("log odds of chosen over rejected", "pairs")
    return {"data": traces, "layout": layout | {"barmode": "overlay", "showlegend": True}}


def heat_map(board: Leaderboard) -> Figure | None:
    """The ranked metric by beta and learning rate: the best setting, where several share both."""
    best: dict[tuple[float, float], tuple[float | None, str]] = {}
    for setting in board.settings:
        first = setting.standings[0]
        if first.run.config and (first.rank or setting.status in (Status.DIVERGED, Status.PRUNED)):
            value = setting.mean if first.rank else None
            point = (first.run.config["optim.lr"], first.run.config["loss.beta"])
            best.setdefault(point, (value, board.metric.show(value) or setting.status))
    known = [value for value, _ in best.values() if value is not None]
    if len(best) < 2 or not known:
        return None
    rates, betas = (sorted(set(values)) for values in zip(*best, strict=True))
    layout = _titles("learning rate", "λ (loss.beta)")
    shades = {"colorscale": _BLUES, "reversescale": board.metric.sign < 0, "showscale": False}
    trace: Figure = {"hovertemplate": "rate %{x}, λ %{y}: %{text}<extra></extra>"}
    if max(len(rates), len(betas)) > _MOST_CELLS:
        values, texts = zip(*best.values(), strict=True)
        marker = shades | {"size": 40, "color": [value or min(known) for value in values]}
        trace |= dict(zip("xy", zip(*best, strict=True), strict=True))
        trace |= {"mode": "markers+text", "text": texts, "marker": marker, "cliponaxis": False}
        kinds = ["log" if values[0] else "linear" for values in (rates, betas)]
    else:
        cells = [[best.get((rate, beta), (None, "")) for rate in rates] for beta in betas]
        trace |= shades | {"type": "heatmap", "texttemplate": "%{text}", "xgap": 2, "ygap": 2}
        trace |= {"x": [f"{rate:g}" for rate in rates], "y": [f"{beta:g}" for beta in betas]}
        trace |= {
            key: [[x[at] for x in row] for row in cells] for at, key in enumerate(("z", "text"))
        }
        kinds = ["category"] * 2
    for axis, kind in zip(("xaxis", "yaxis"), kinds, strict=True):
        layout[axis] |= {"type": kind, "showgrid": False}
    return {"data": [trace | {"textfont": {"color": "#1c2430"}}], "layout": layout}


def _titles(x: str, y: str) -> dict[str, Any]:
    return {"xaxis": {"title": {"text": x}}, "yaxis": {"title": {"text": y}}}
