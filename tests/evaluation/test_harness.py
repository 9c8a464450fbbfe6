"""lm-evaluation-harness's tasks on live weights, and what `task=eval` finds of wrong labels."""

import pytest

from orpo_exp.errors import OrpoError
from tests import tiny
from tests.harness_tasks import NAMES, write_tasks
from tests.helpers import metrics, read_jsonl, run, summary, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        yield f"eval.tasks=[{','.join(NAMES)}] eval.include_path={write_tasks(folder / 'tasks')}"


def of_tasks(line):
    return {name: value for name, value in line.items() if name.startswith("tasks/")}


def test_tasks_give_the_harnesss_own_figures_live_and_on_the_export(tasks, pairs, tmp_path, capsys):
    model = tiny.write_model(tmp_path / "model", "llama", adds_start=True)
    settings = "train.steps=3 optim.lr=1e-2 data.eval_fraction=0.3"
    before, after = metrics(run(tmp_path / "run", model, pairs, settings, tasks), "eval")
    assert of_tasks(before) == pytest.approx(tiny.golden("harness"), rel=1e-5)
    assert "tasks/pick/acc_norm: " in capsys.readouterr().out
    found = summary(run(tmp_path / "eval", tmp_path / "run" / "export", pairs, "task=eval", tasks))
    assert of_tasks(found["eval"]) == pytest.approx(of_tasks(after), rel=1e-5)
    assert found["start"] == pytest.approx(of_tasks(before), rel=1e-5)
    assert "Against the starting model" in (tmp_path / "eval" / "report.html").read_text()


def test_a_missing_folder_of_tasks_is_refused_before_the_run(model, pairs, tmp_path):
    with pytest.raises(OrpoError, match=r"eval\.include_path: there is no folder"):
        run(tmp_path, model, pairs, "eval.tasks=[pick] eval.include_path=no data.eval_fraction=0.3")
    assert not (tmp_path / "summary.json").exists()


def test_the_margin_over_the_start_finds_flipped_labels(model, tmp_path):
    rows = tiny.make_pairs(200)
    for row in rows[::10]:
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    export = run(tmp_path / "run", model, data, "loss=dpo optim.lr=1e-3") / "export"
    lines = read_jsonl(run(tmp_path / "eval", export, data, "task=eval") / "scores.jsonl")
    worst = sorted(lines, key=lambda line: line["implicit_margin"])[:20]
    assert sum(line["row"] % 10 == 1 and "chosen" in line for line in worst) >= 15
    assert "Most likely mislabelled" in (tmp_path / "eval" / "report.html").read_text()
