"""What earlier releases promised: their folders open, and their names work."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml

import orpo_exp
from orpo_exp.cli.compose import compose_config, preview, to_config, with_tuning
from orpo_exp.cli.overrides import spell
from orpo_exp.config.settings import flatten
from tests.fixtures.make import COMMON, JOBS, LONGER_STEPS
from tests.helpers import (
    assert_same_metrics,
    command,
    read_jsonl,
    run,
    run_words,
    summary,
    weights,
    without_answers,
)

FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())
SURFACE = json.loads((FORMAT_1 / "surface.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "stored"))
    return Path()


def longer(name):
    return f"{JOBS[name]} {COMMON} run_dir={name} train.steps={LONGER_STEPS}".split()


def released_metrics(run_dir):
    return without_answers(read_jsonl(run_dir / "metrics.jsonl"))  # Format 1 had none of those.


@pytest.mark.parametrize("name", ["full", "lora_dpo"])
def test_a_run_resumes_to_what_its_release_would_have_reached(name, stored, capsys):
    run_words(longer(name))
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_same_metrics(released_metrics(stored / name), EXPECTED[name])


def test_so_does_a_sweep(stored):
    assert command(*longer("sweep")).count("Resuming after step 2") == 2
    for trial in ("sweep/trial_0", "sweep/trial_1"):
        assert_same_metrics(released_metrics(stored / trial), EXPECTED[trial])


def test_a_key_that_is_newer_than_a_run_cant_change_it(stored):
    for change in ("optim.name=lion", "optim.b1=0.5"):
        with pytest.raises(orpo_exp.OrpoError, match=change.partition("=")[0]):
            run_words([*longer("full"), change])


@pytest.mark.parametrize("name", ["full", "lora_dpo", "sweep/trial_1"])
def test_a_run_exports_the_same_weights_again(name, stored):
    shutil.rmtree(stored / name / "export")
    run(stored / name, "model", "gone", "task=export")
    found, expected = weights(stored / name), weights(FORMAT_1 / name)
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert found[key] == pytest.approx(value, abs=1e-7)


@pytest.mark.parametrize("name", JOBS)
def test_a_folder_reports_and_loads(name, stored):
    (stored / name / "report.html").unlink()
    run(stored / name, "gone", "gone", "task=report")
    assert "Sample answers" in (stored / name / "report.html").read_text()
    results = orpo_exp.load_run(name)
    assert (results.export_dir / "model.safetensors").is_file()
    if name == "sweep":
        with (FORMAT_1 / "sweep" / "leaderboard.csv").open(newline="") as file:
            assert list(results.leaderboard["trial"]) == [r["trial"] for r in csv.DictReader(file)]
    else:
        assert results.summary == summary(FORMAT_1 / name)


def test_a_saved_config_repeats_its_run(stored):
    command("full/config.yaml", "run_dir=again")
    lines = (released_metrics(stored / name) for name in ("again", "full"))
    assert_same_metrics(*lines)


def test_every_released_key_and_name_works():
    saved = flatten(yaml.safe_load((FORMAT_1 / "full" / "config.yaml").read_text()))
    config = compose_config([f"{key}={spell(value)}" for key, value in saved.items()])
    found = json.loads(json.dumps(flatten(config.as_dict())))
    assert {key: found[key] for key in saved} == saved
    assert all(getattr(orpo_exp, name) for name in SURFACE["names"])


@pytest.mark.parametrize("words", SURFACE["configs"])
def test_every_released_preset_gives_the_same_settings(words):
    composed = preview(with_tuning([*words.split(), "run_dir=r"], preview))
    config = to_config(composed, composed.hydra)
    found = json.loads(json.dumps(flatten(config.as_dict())))
    # Shares of answers need more of them, and longer ones. No weight depends on either.
    raised = {"train.samples": 8, "generate.max_tokens": 64}
    expected = SURFACE["defaults"] | raised | SURFACE["configs"][words]
    if config.mesh.is_auto:  # It was always this, and now suits the job. No result depends on it.
        found |= {"mesh.data": 1, "mesh.fsdp": -1, "mesh.tensor": 1}
    assert {key: found.get(key) for key in expected} == expected


def test_a_run_whose_tokens_were_wrong_says_why_it_cant_go_on(stored):
    found = summary(stored / "full")
    found["identity"]["tokens"] = "as an earlier release made them"
    (stored / "full" / "summary.json").write_text(json.dumps(found))
    with pytest.raises(orpo_exp.OrpoError, match=r"release that began it.*task=export"):
        run_words(longer("full"))
