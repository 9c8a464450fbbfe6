"""The real step, compiled for TPUs that aren't here."""

import json
from importlib.util import find_spec

import pytest

from orpo_exp.cli.compose import compose_config
from orpo_exp.errors import OrpoError
from orpo_exp.tasks import plan
from tests import tiny
from tests.helpers import command, run

needs_compiler = pytest.mark.skipif(not find_spec("libtpu"), reason="needs the tpu extra")


def planned(tmp_path, *words):
    output = command("task=plan", f"run_dir={tmp_path / 'plan'}", *words, HF_HUB_OFFLINE="1")
    return json.loads((tmp_path / "plan" / "plan.json").read_text()), output


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [("mistral_7b", 7_241_732_096), ("falcon_7b", 6_921_720_704), ("falcon_40b", 41_303_293_952)],
)
def test_large_presets_carry_their_models_sizes(preset, parameters):
    assert plan.count_parameters(plan._model(compose_config([f"model={preset}"]))) == parameters


@needs_compiler
def test_a_small_model_fits_two_slices_with_the_splash_kernel(tmp_path):
    model = tiny.write_model(tmp_path / "model", "gemma2")
    (model / "model.safetensors").unlink()
    settings = ["plan.topology=v5e:2x2", "plan.slices=2", "mesh=two_slices", "mesh.tensor=2"]
    found, _ = planned(tmp_path, f"model.path={model}", "data.max_length=128", *settings)
    assert found["fits"]
    assert 0 < found["peak_gib"] < found["limit_gib"] == 15.75
    assert (found["attention"], found["dtype"]) == ("splash", "bfloat16")
    assert found["mesh"] == {"data": 2, "fsdp": 2, "tensor": 2}


@needs_compiler
def test_mistral_does_not_fit_four_chips_and_the_plan_says_what_would(tmp_path):
    found, output = planned(tmp_path, "model=mistral_7b", "plan.topology=v5e:2x2")
    assert not found["fits"]
    assert found["peak_gib"] > found["state_gib"] > found["limit_gib"]
    assert "over 16 such devices" in output


def test_an_unknown_chip_is_refused(model, pairs, tmp_path):
    with pytest.raises(OrpoError, match=r"v9:2x2.*v5e:4x4"):
        run(tmp_path, model, pairs, "task=plan plan.topology=v9:2x2")
