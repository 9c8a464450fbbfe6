"""A step depends only on the weights and the set of pairs, and its numbers are TRL's."""

import os

import numpy as np
import pytest

from tests import tiny
from tests.helpers import arguments, command, metrics, run, weights, write_jsonl

TRL_NAMES = (
    "loss nll_loss grad_norm learning_rate log_odds_ratio log_odds_chosen logps/chosen "
    "logps/rejected rewards/chosen rewards/rejected rewards/margins rewards/accuracies"
)
TRL_RUNS = {
    "llama": "optim.lr=1e-3 optim.schedule=constant",
    "mistral": "optim.lr=1e-3 loss.beta=0.5 optim.schedule=cosine",
    "gpt2": "optim.lr=2e-3 optim.weight_decay=5 optim.warmup_steps=2 optim.clip_norm=0 "
    "optim.schedule=constant",
}
COMMON = "train.steps=3 train.batch_size=7 optim.lr=1e-3 data.eval_fraction=0.3"


@pytest.mark.parametrize("name", TRL_RUNS)
def test_steps_match_trl(name, pairs, tmp_path):
    model = tiny.write_model(tmp_path / "model", name, adds_start=True)
    settings = "data.chat_template=none data.shuffle=false data.eval_fraction=0 train.steps=5"
    run_dir = run(tmp_path / "run", model, pairs, settings, TRL_RUNS[name])
    for ours, theirs in zip(metrics(run_dir), tiny.golden("trl")[name], strict=True):
        for key in TRL_NAMES.split():
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4, abs=1e-5), (ours["step"], key)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A sliding window, and pairs that span several attention tiles."""
    folder = tmp_path_factory.mktemp("job")
    data = write_jsonl(folder / "pairs.jsonl", tiny.make_pairs(24, longest=60))
    return tiny.write_model(folder / "model", "mistral"), data


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    return run(tmp_path_factory.mktemp("reference"), *job, COMMON, "train.layout=padded")


def assert_same_run(found, expected):
    for split in ("train", "eval"):
        assert metrics(expected, split)
        for ours, theirs in zip(metrics(found, split), metrics(expected, split), strict=True):
            for key in ours.keys() - {"seconds", "pairs_per_second", "token_fill", "split"}:
                assert ours[key] == pytest.approx(theirs[key], rel=1e-4, abs=1e-5), (split, key)
    for name, value in weights(expected).items():
        np.testing.assert_allclose(weights(found)[name], value, atol=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        "train.layout=packed",
        "train.microbatch_tokens=1 train.remat=full",
        "train.microbatch_tokens=200 train.remat=none",
        "train.layout=padded train.microbatch_tokens=600",
    ],
)
def test_layout_and_microbatch_change_nothing(overrides, job, reference, tmp_path):
    assert_same_run(run(tmp_path, *job, COMMON, overrides), reference)


@pytest.mark.parametrize(
    "overrides",
    [
        "mesh=auto",
        "mesh=data_parallel train.layout=padded",
        "mesh.fsdp=2 mesh.tensor=2 train.microbatch_tokens=256",
    ],
)
def test_four_devices_change_nothing(overrides, job, reference, tmp_path):
    flags = os.environ["XLA_FLAGS"] + " --xla_force_host_platform_device_count=4"
    command(*arguments(tmp_path, *job, COMMON, overrides), XLA_FLAGS=flags)
    assert_same_run(tmp_path, reference)


@pytest.mark.parametrize("loss", ["loss.nll_scope=response", "loss=sft"])
def test_layouts_agree_under_other_losses(loss, model, pairs, tmp_path):
    packed, padded = (
        run(tmp_path / layout, model, pairs, COMMON, loss, f"train.layout={layout}")
        for layout in ("packed", "padded")
    )
    assert_same_run(packed, padded)
    assert {"pair_accuracy", "logps/rejected", "log_odds_chosen"} < metrics(packed, "eval")[
        0
    ].keys()


def test_bfloat16_is_close_and_keeps_float32_weights(job, reference, tmp_path):
    run(tmp_path, *job, COMMON, "model.dtype=bfloat16")
    found, expected = ([line["loss"] for line in metrics(r)] for r in (tmp_path, reference))
    assert found == pytest.approx(expected, rel=0.01)
    assert found != expected
    assert {str(value.dtype) for value in weights(tmp_path).values()} == {"float32"}
