"""Our decoder against transformers, and weights in and out."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from orpo_exp.batch import TokenRows
from orpo_exp.errors import OrpoError
from orpo_exp.hf import weights as hf_weights
from orpo_exp.hf.folder import find_model
from orpo_exp.mesh import make_mesh
from orpo_exp.models.decoder import Architecture
from tests import tiny


def load(path):
    folder = find_model(str(path))
    return folder, hf_weights.load_params(folder, make_mesh())


def same_params(left, right):
    return jax.tree.all(jax.tree.map(np.array_equal, left, right))


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_logprobs_match_transformers(name, tmp_path):
    golden = tiny.golden("models")[name]
    folder, params = load(tiny.write_model(tmp_path, name))
    ids = np.array([golden["ids"]])

    @jax.jit
    def logprobs(params):
        model, length = Architecture(folder.spec).bind(params), ids.shape[1]
        hidden = model(TokenRows(ids, np.arange(length)[None], np.full_like(ids, length)))
        return jax.nn.log_softmax(model.logits(hidden))[0]

    found = logprobs(params)[np.arange(ids.shape[1] - 1), ids[0, 1:]]
    np.testing.assert_allclose(found, golden["logprobs"], atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "llama_biased", "mistral", "gpt2"])
def test_saved_weights_have_transformers_names_and_values(name, tmp_path):
    folder, params = load(tiny.write_model(tmp_path / "in", name))
    hf_weights.save_params(params, folder, tmp_path, "float32")
    saved = load_file(tmp_path / "model.safetensors")
    assert {k: list(v.shape) for k, v in saved.items()} == tiny.golden("models")[name]["shapes"]
    assert same_params(saved, load_file(tmp_path / "in" / "model.safetensors"))


def test_sharded_bfloat16_files_load(tmp_path, monkeypatch):
    folder, params = load(tiny.write_model(tmp_path, "mistral"))
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr(hf_weights, "SHARD_BYTES", 20_000)
    hf_weights.save_params(params, folder, tmp_path, "bfloat16")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    rounded = jax.tree.map(lambda x: x.astype(ml_dtypes.bfloat16).astype(np.float32), params)
    assert same_params(load(tmp_path)[1], rounded)

    shards[1].unlink()
    with pytest.raises(OrpoError, match=f"lacks {shards[1].name}"):
        load(tmp_path)


def test_old_gpt2_checkpoints_have_no_prefix_and_store_masks(tmp_path, capsys):
    _, params = load(tiny.write_model(tmp_path, "gpt2"))
    file = tmp_path / "model.safetensors"
    bare = {name.removeprefix("transformer."): value for name, value in load_file(file).items()}
    save_file(bare | {"h.0.attn.bias": np.ones((1, 1, 4, 4), np.float32)}, file)
    assert same_params(load(tmp_path)[1], params)
    assert "Warning" not in capsys.readouterr().out


def test_pickled_weights_are_refused_with_the_way_to_convert(tmp_path):
    tiny.write_model(tmp_path, "llama")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(OrpoError, match=r"(?s)Pickled weights.*save_pretrained"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'.*gpt2, llama, mistral"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_act": "mish"}, "mish"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"num_hidden_layers": 3}, r"model\.layers\.2\..* is missing"),
        ({"intermediate_size": 64}, r"gate_proj.*\[48, 32\].*\[64, 32\]"),
        ({"tie_word_embeddings": True}, "stored head differs"),
    ],
)
def test_models_that_we_would_get_wrong_are_refused(changes, message, tmp_path):
    edit_config(tiny.write_model(tmp_path, "linear"), **changes)
    with pytest.raises(OrpoError, match=message):
        load(tmp_path)


def test_damaged_weights_and_missing_tokenizers_are_named(tmp_path):
    file = tiny.write_model(tmp_path, "gpt2") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(OrpoError, match="not a whole safetensors file"):
        load(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    with pytest.raises(OrpoError, match="tokenizer"):
        find_model(str(tmp_path)).load_tokenizer()
