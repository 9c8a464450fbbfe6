"""An export keeps its starting model's files, and can go to the hub."""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import sentencepiece
from huggingface_hub import constants
from transformers import AutoTokenizer

from orpo_exp.errors import OrpoError
from tests import tiny
from tests.helpers import run, summary

SETTINGS = "train.steps=1 data.eval_fraction=0"


def write_sentencepiece_model(folder, name):
    """With tokenizer.model, and no tokenizer.json."""
    tiny.write_model(folder, name)
    (folder / "tokenizer.json").unlink()
    texts, trained = (text for pair in tiny.make_pairs(60) for text in pair.values()), io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_writer=trained, vocab_size=340, minloglevel=2, **options
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    kind = "GemmaTokenizer" if name == "gemma2" else "LlamaTokenizer"
    settings = {
        "tokenizer_class": kind,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"add_bos_token": True}))
    return folder


def test_a_sentencepiece_tokenizer_is_read_and_copied_as_it_is(pairs, tmp_path):
    model = write_sentencepiece_model(tmp_path / "model", "llama")
    config = tiny.CONFIGS["llama"] | {
        "transformers.js_config": {"x": 1},
        "auto_map": {"A": "own.Code"},
    }
    (model / "config.json").write_text(json.dumps(config))
    export = run(tmp_path / "run", model, pairs, SETTINGS) / "export"
    for name in ("tokenizer.model", "tokenizer_config.json"):
        assert (export / name).read_bytes() == (model / name).read_bytes()
    assert not list(export.glob("*.jinja"))
    assert config.keys() - json.loads((export / "config.json").read_text()).keys() == {"auto_map"}

    (tmp_path / "t.jinja").write_text(tiny.CHATML)
    own = f"data.chat_template={tmp_path / 't.jinja'}"
    export = run(tmp_path / "added", model, pairs, SETTINGS, own) / "export"
    before, after = map(AutoTokenizer.from_pretrained, (model, export))
    assert after.encode("the red sail") == before.encode("the red sail")
    assert after.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"]) == [340, 341]
    assert (after.chat_template, after.eos_token) == (tiny.CHATML, "<|im_end|>")
    assert json.loads((export / "config.json").read_text())["eos_token_id"] == 341


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        sent, state = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server.state
        path, status = self.path.partition("?")[0], 200
        if self.headers.get("Authorization") != "Bearer hf_test" and "yaml" not in path:
            status, body = 401, {"error": "Invalid credentials"}
        elif path.endswith("/auth-check/write") and state.get("read_only"):
            status, body = 403, {"error": "This token can only read"}
        elif path.endswith("/repos/create"):
            asked = json.loads(sent)
            state.setdefault(
                "private", asked.get("private") or asked.get("visibility") == "private"
            )
            body = {"url": f"{constants.ENDPOINT}/lab/tuned"}
        elif "/preupload/" in path:
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            body = {"files": [{"path": f["path"]} | regular for f in json.loads(sent)["files"]]}
        elif "/commit/" in path:
            for line in map(json.loads, sent.splitlines()):
                if line["key"] == "file":
                    state["files"][line["value"]["path"]] = base64.b64decode(
                        line["value"]["content"]
                    )
                elif line["key"] == "deletedFile":
                    del state["files"][line["value"]["path"]]
            body = {
                "commitUrl": f"{constants.ENDPOINT}/lab/tuned/commit/{'a' * 40}",
                "commitOid": "a" * 40,
            }
        elif "/tree/" in path:
            body = [
                {"type": "file", "path": name, "size": 1, "oid": name} for name in state["files"]
            ]
        else:
            body = {"id": "lab/tuned", "private": state.get("private"), "sha": "a" * 40}
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = answer

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.state = {"files": {"notes.txt": b"", "model-00001-of-00002.safetensors": b""}}
    server.state["files"] |= {"chat_template.jinja": b"", "special_tokens_map.json": b""}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    for name, value in {
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    yield server.state
    server.shutdown()


def test_the_export_is_uploaded_privately_and_replaces_older_weights(hub, model, pairs, tmp_path):
    export = run(tmp_path, model, pairs, SETTINGS, "export.hub_repo=lab/tuned") / "export"
    assert hub["private"] is True
    sent = {p.name: p.read_bytes() for p in export.iterdir() if p.name != "trained_prompts.json"}
    assert hub["files"] == {"notes.txt": b""} | sent
    assert summary(tmp_path)["export"]["url"].endswith("/lab/tuned")


def test_a_public_repo_or_a_bad_token_is_refused_before_training(
    hub, model, pairs, tmp_path, monkeypatch
):
    job, hub["private"] = (
        (tmp_path / "run", model, pairs, SETTINGS, "export.hub_repo=lab/tuned"),
        False,
    )
    with pytest.raises(OrpoError, match=r"export\.hub_private=false"):
        run(*job)
    hub["read_only"] = True
    with pytest.raises(OrpoError, match="a token that can write"):
        run(*job, "export.hub_private=false")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(OrpoError, match="hf auth login"):
        run(*job)
    assert not job[0].exists()
