"""Ranking, findings, the page and the W&B Report, from run folders written by hand."""

import csv
import json
import os
import re
import shutil
import subprocess
import threading
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from scipy import stats

from orpo_exp.cli.compose import compose_config
from orpo_exp.reporting import charts, statistics
from orpo_exp.reporting.findings import findings
from orpo_exp.reporting.ranking import rank
from orpo_exp.reporting.runs import Run
from orpo_exp.reporting.write import write_sweep_report
from orpo_exp.storage.paths import write_json
from orpo_exp.storage.run_folder import RunFolder, scores_file
from tests.helpers import command

ATTACK = "</script><img src=x onerror=alert(1)>"
PAIRS = 120
START = -2 + np.random.RandomState(0).normal(0, 0.2, (PAIRS, 2))


def make_run(path, chosen=0.0, rejected=0.0, losses=(2.0, 1.9, 1.8), settings=(), **summary):
    """`chosen` and `rejected` are how far the held-out log-probabilities moved."""
    path.mkdir()
    folder = RunFolder(path)
    facts = {"status": "finished", "total_steps": 8, "held_out": "data", "id": f"id-{path.name}"}
    folder.start_summary(task="train", **facts | summary)
    folder.write_config(compose_config(["data.path=x", *settings]).as_dict())
    after = START + np.stack(np.broadcast_arrays(chosen, rejected), axis=-1)
    for step in range(1, 9):
        folder.log("train", step, {"loss": 3 - step / 10, "rewards/chosen": -0.2})
    for step, loss, logps in zip((0, 4, 8), losses, (START, after, after), strict=True):
        folder.log(
            "eval", step, {"loss": loss, "pair_accuracy": float((np.diff(logps) < 0).mean())}
        )
        lines = [
            {"row": row, "logps/chosen": c, "logps/rejected": r}
            | {"tokens/chosen": 5 + row % 7, "tokens/rejected": 8}
            for row, (c, r) in enumerate(logps.tolist())
        ]
        lines[0] |= dict.fromkeys(("prompt", "chosen", "rejected"), ATTACK)
        folder.write_lines(scores_file(step), lines)
    folder.write_lines(
        "samples.jsonl", [{"step": n, "prompt": "Hi", "answer": ATTACK} for n in (0, 8)]
    )
    return Run(folder)


@pytest.fixture
def sweep(tmp_path):
    trials = []
    for number, (beta, rate) in enumerate([(0.1, 1e-5), (0.1, 1e-4), (1.0, 1e-5), (1.0, 1e-4)]):
        swept = {"loss.beta": str(beta), "optim.lr": str(rate), "tracker.name": f"'=1+{number}'"}
        settings = list(map("=".join, swept.items()))
        make_run(tmp_path / f"trial_{number}", 0.1 * number, settings=settings)
        trials.append({"name": f"trial_{number}", "swept": swept, "command": ATTACK})
    write_json(tmp_path / "sweep.json", {"format_version": 1, "trials": trials})
    write_sweep_report(tmp_path)
    return tmp_path


@pytest.mark.parametrize("seed", range(8))
def test_intervals_and_the_paired_test_match_scipys(seed):
    random = np.random.RandomState(seed)
    hits, others = random.rand(2, 40) < [[0.8], [0.55]]
    wilson = stats.binomtest(hits.sum(), 40).proportion_ci(method="wilson")
    assert statistics.share(hits)[1:] == pytest.approx(tuple(wilson))
    values = random.normal(size=9)
    student = stats.ttest_1samp(values, 0).confidence_interval()
    assert statistics.mean(values)[1:] == pytest.approx(tuple(student))
    exact = stats.binomtest((hits & ~others).sum(), (hits != others).sum())
    assert statistics.differ(hits, others) == (exact.pvalue < 0.05)


def test_ranking_goes_by_accuracy_and_then_margin_and_never_by_loss(tmp_path):
    board = rank(
        [
            make_run(tmp_path / "low_loss", 0.1, losses=(2, 1, 0)),
            make_run(tmp_path / "wrecked", 1.2, -9, status="diverged"),
            make_run(tmp_path / "narrow", 0.5, -0.9),
            make_run(tmp_path / "wide", -0.5, -4, losses=(2, 5, 9)),
        ]
    )
    found = [(s.run.name, s.rank, s.tied_with_best, s.chosen_fell) for s in board.standings]
    assert found == [
        ("wide", 1, True, True),
        ("narrow", 2, True, False),
        ("low_loss", 3, False, False),
        ("wrecked", None, False, False),
    ]
    assert "wide can't be told apart from narrow" in " ".join(board.notes)


def test_trials_with_different_held_out_data_are_not_ranked(tmp_path):
    board = rank([make_run(tmp_path / "a"), make_run(tmp_path / "b", held_out="other")])
    assert board.winner is None
    assert "share no held-out pair" in board.notes[0]


@pytest.mark.parametrize(
    ("how", "titles"),
    [
        ({"chosen": 0.3}, []),
        ({"chosen": 0.1, "rejected": 0.1}, ["Flat margin"]),
        ({"chosen": -0.3, "rejected": -0.9}, ["Both likelihoods falling"]),
        ({"chosen": 0.3, "losses": (2, 1.5, 1.9)}, ["Overfitting"]),
        ({"chosen": 0.3, "data": {"chosen_longer": 0.9}}, ["Preference explained by length"]),
        ({"chosen": np.arange(PAIRS) % 7 / 6}, ["Preference explained by length"]),
    ],
)
def test_findings(how, titles, tmp_path):
    assert [finding.title for finding in findings(make_run(tmp_path / "run", **how))] == titles


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data)


def test_users_text_stays_text(sweep):
    page = Page((sweep / "report.html").read_text())
    assert not {"script", "img"} & set(page.tags)
    assert page.texts.count(ATTACK) == 6
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert page.tags.count("svg") == page.tags.count("figure") == 5
    with (sweep / "leaderboard.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["tracker.name"] for row in rows] == [f"'=1+{n}" for n in (3, 2, 1, 0)]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_opens_the_page_without_a_complaint(sweep, tmp_path_factory):
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --enable-logging=stderr --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    profile = f"--user-data-dir={tmp_path_factory.mktemp('profile')}"
    words = ["chromium", *flags.split(), offline, profile, (sweep / "report.html").as_uri()]
    opened = subprocess.run(words, capture_output=True, text=True, timeout=200)
    assert opened.stdout.count("<svg") == 5
    assert "CONSOLE" not in opened.stderr


class FakeWandb(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        name = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
        viewer = {"id": "1", "entity": "team", "username": "me", "name": "Me", "email": None}
        viewer |= {"admin": False, "flags": "{}", "deletedAt": None, "teams": {"edges": []}}
        data = {"viewer": viewer | {"apiKeys": {"edges": []}}}
        if name == "ProjectInternalId":
            data = {"project": {"id": "1", "internalId": "internal"}}
        elif name == "GetProjects":
            project = {
                "id": "1",
                "name": "orpo-exp",
                "entityName": "team",
                "createdAt": "2025-01-01",
            }
            edges = [{"node": project | {"isBenchmark": False, "user": None}}]
            data = {
                "models": {"pageInfo": {"endCursor": None, "hasNextPage": False}, "edges": edges}
            }
        elif name == "upsertView":
            self.server.saved.append(request["variables"])
            data = {
                "upsertView": {"view": {"id": "report-1", "spec": request["variables"]["spec"]}}
            }
        body = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


def test_the_wandb_report_is_saved_once_and_then_replaced(sweep):
    server = ThreadingHTTPServer(("127.0.0.1", 0), FakeWandb)
    server.saved = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    online = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_MODE": None}
    for _ in range(2):
        output = command("task=report", f"run_dir={sweep}", WANDB_API_KEY="0" * 40, **online)
        assert re.search(r"W&B Report: .*/team/orpo-exp/reports/.*report-1", output)
    server.shutdown()
    assert [saved["id"] for saved in server.saved] == [None, "report-1"]

    grids = [
        b["metadata"] for b in json.loads(server.saved[0]["spec"])["blocks"] if "metadata" in b
    ]
    panels = [panel for grid in grids for panel in grid["panelBankSectionConfig"]["panels"]]
    plotted = {metric for panel in panels for metric in panel["config"].get("metrics", [])}
    wanted = (
        "rewards/chosen",
        "rewards/rejected",
        "rewards/margins",
        "log_odds_chosen",
        "nll_loss",
    )
    assert {f"{split}/{name}" for split in ("train", "eval") for name in wanted} < plotted
    assert {panel["config"].get("xAxis") for panel in panels[1:]} == {"step"}
    assert "config:loss.value.beta" in [
        column["accessor"] for column in panels[0]["config"]["columns"]
    ]
    assert all(f"id-trial_{n}" in json.dumps(grids[0]["runSets"][0]["filters"]) for n in range(4))


def test_the_heat_map_has_cells_when_only_the_rate_varies(tmp_path):
    runs = [make_run(tmp_path / str(n), n / 10, settings=[f"optim.lr={n}e-5"]) for n in (1, 2)]
    mesh = charts.heat_map(rank(runs)).partition('id="QuadMesh')[2].partition("</g>")[0]
    cells = [np.array(re.findall(r"[\d.]+", d), float) for d in re.findall(r' d="([^"]*)"', mesh)]
    assert len(cells) == 2
    assert all(np.ptp(cell.reshape(-1, 2), axis=0).min() > 50 for cell in cells)
