"""The pages in Chromium, with no network, at a desktop's width and a phone's."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from orpo_exp.reporting.comparison import write_comparison
from orpo_exp.reporting.wins import win_rates
from orpo_exp.reporting.write import write_run_report, write_sweep_report
from orpo_exp.storage.run_folder import RunFolder
from tests.helpers import run, write_jsonl
from tests.reporting.folders import ATTACK, make_run, make_sweep
from tests.tiny import make_pairs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium"),
]
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
PAGES = ("run", "sweep", "comparison", "evaluation")


def make_comparison(path):
    lines = [
        {"row": n, "prompt": ATTACK, "answer": "A longer answer", "baseline": "Hi" * (n > 1)}
        | {"outcome": outcome, "seen": False, "contradicted": False, "baseline_empty": n <= 1}
        | {"answer_reward": 7.25, "baseline_reward": 1, "answer_tokens": 3, "baseline_tokens": 1}
        for n, outcome in enumerate([1, 1, 1, 0, 0, 0.5])
    ]
    answers = dict.fromkeys(("answers/tokens", "answers/stopped", "answers/looping"), 0.1)
    path.mkdir()
    folder, figures = RunFolder(path), win_rates(lines, list(range(6)))
    about = {"answers": answers, "baseline_answers": answers, "baseline": {"path": "start"}}
    folder.start_summary(task="compare", **figures, **about)
    write_comparison(folder, lines)


@pytest.fixture(scope="module")
def pages(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    write_run_report(make_run(root / "run", 0.4).folder)
    (root / "sweep").mkdir()
    statuses = ["finished"] * 4 + ["pruned"] * 2 + ["failed"] * 2
    trials = [
        (
            {"loss": "orpo" if n < 2 else "dpo", "optim.lr": f"{1 + n // 2}e-5"}
            | {"train.seed": str(n % 2), "tracker.name": f"'{ATTACK}'"},
            {"chosen": 0.4 - n / 20, "status": status, "losses": (2, 1.9 - n / 10, 1)},
        )
        for n, status in enumerate(statuses)
    ]
    make_sweep(root / "sweep", trials)
    write_run_report(RunFolder(root / "sweep" / "trial_0"))
    write_sweep_report(root / "sweep")
    make_comparison(root / "comparison")
    rows = [pair | {"kind": "ab"[n % 2]} for n, pair in enumerate(make_pairs(12))]
    data = write_jsonl(root / "rows.jsonl", rows)
    run(root / "evaluation", model, data, "task=eval data.columns.category=kind")
    write_run_report(RunFolder(root / "evaluation"))  # With the charts, which `run` leaves out.
    return root


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def visit(browser, pages):
    complaints, contexts = [], []

    def visit(name, **device):
        contexts.append(browser.new_context(offline=True, **device))
        page = contexts[-1].new_page()
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda found: complaints.append(found))
        page.goto((pages / name / "report.html").as_uri())
        return page

    yield visit
    for context in contexts:
        context.close()
    assert complaints == []


def drawn(page, figure):
    chart = page.locator(f'[data-figure="{figure}"]')
    chart.scroll_into_view_if_needed()
    chart.locator("svg").first.wait_for()
    return chart


@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
@pytest.mark.parametrize("name", PAGES)
def test_a_page_fits_hides_no_row_and_keeps_text_as_text(name, device, visit):
    page, width = visit(name, **device), device["viewport"]["width"]
    if name != "comparison":
        assert drawn(page, "histogram").evaluate("x => x.layout.xaxis.fixedrange") == (width < 700)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    scrolling = """all => all.filter(x => x.scrollHeight > x.clientHeight + 2
        && /auto|scroll/.test(getComputedStyle(x).overflowY)).length"""
    assert page.eval_on_selector_all("main *", scrolling) == 0
    widths = page.eval_on_selector_all(".texts td div", "all => all.map(x => x.clientWidth)")
    assert min(widths) > 200 and page.locator("img").count() == 0


def test_a_sweeps_first_screen_has_the_tests_and_the_command_and_its_tables_sort(visit):
    page = visit("sweep", **DESKTOP)
    for part in (page.get_by_text("To reproduce"), page.locator("#settings tr").last):
        assert part.bounding_box()["y"] < 800
    assert "Tied with best" in page.locator("#settings").text_content()
    head, names = page.locator("#trials th", has_text="Trial"), "#trials td:nth-child(2)"
    head.click()
    head.click()
    assert page.locator(names).first.text_content().strip() == "trial_7"


def test_curves_have_bands_their_own_axes_and_true_values_on_hover(visit):
    page = visit("sweep", **DESKTOP)
    assert drawn(page, "eval/rewards/chosen loss.name=dpo").locator(".js-fill").count() > 0
    chart = drawn(page, "train/loss loss.name=orpo")
    page.fill("#smoothing", "0.5")
    last = "document.querySelector('[data-figure^=\"train/loss\"]').data.at(-1).y.at(-1)"
    chart.scroll_into_view_if_needed()
    page.wait_for_function(f"() => {last} > 2.2")
    losses = 3 - np.arange(1, 9) / 10
    assert page.evaluate(last) == pytest.approx(np.average(losses, weights=2.0 ** np.arange(8)))
    chart.locator(".point").last.hover(force=True)
    label = chart.locator(".hovertext").text_content()
    assert "2.2 at step 8, smoothed 2.29" in label and ATTACK in label
    page.locator(".legend input").first.uncheck()
    chart.scroll_into_view_if_needed()
    chart.locator(".point").first.wait_for(state="detached")


def test_a_trial_names_its_sweep_and_leaves_the_verdict_to_it(visit):
    page = visit("sweep/trial_0", **DESKTOP)
    text = page.locator("main").text_content()
    assert "loss=orpo" in text and "beats the" not in text
    page.get_by_role("link", name="sweep").click()
    assert page.locator("#settings").count() == 1


def test_a_comparison_filters_to_its_losses_and_shows_scores_and_empty_wins(visit):
    page = visit("comparison", **PHONE)
    text = page.locator("main").text_content()
    assert "2 of its 3 wins were against an empty answer" in text and "score 7.25" in text
    page.check("#losses")
    assert page.locator(".duel:visible").count() == 2


def test_an_evaluation_has_categories_and_suspects(visit):
    page = visit("evaluation", **DESKTOP)
    assert page.locator("#categories tbody tr").count() == 2
    assert page.locator("#worst tbody tr").count() == 12


def test_there_is_a_dark_mode_and_print_has_every_chart(visit):
    page = visit("run", color_scheme="dark", **DESKTOP)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 28)"
    page.wait_for_function("() => window.Plotly")
    page.pdf()
    assert page.locator(".chart:has(svg)").count() == page.locator(".chart").count() > 4
