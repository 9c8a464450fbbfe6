"""Hub datasets, through the real clients and a mock hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest

from tests.helpers import Inspected, arguments, chat_pair, command

pytestmark = pytest.mark.slow

CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: small-train.jsonl}
- config_name: large
  data_files:
  - {split: train, path: large-train.jsonl}
  - {split: extra, path: large-extra.jsonl}
---
"""
COMMITS = {"main": "a" * 40, "v2": "b" * 40}


def files_at(commit):
    names = re.findall(r"[\w-]+\.jsonl", CARD)
    rows = {
        name: {"prompt": f"{name} {commit[0]}", "chosen": "007", "rejected": "no"} for name in names
    }
    return {"README.md": CARD} | {name: json.dumps(row) + "\n" for name, row in rows.items()}


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlparse(self.path).path)
        commit = COMMITS["v2" if re.search("/(v2|b{40})", path) else "main"]
        files = files_at(commit)
        tree = [{"type": "file", "path": n, "size": len(t), "oid": n} for n, t in files.items()]
        if "/lab/prefs" not in path:
            body = None
        elif "/resolve/" in path:
            body = files.get(path.rpartition("/")[2])
        elif "/tree/" in path or "/paths-info/" in path:
            body = json.dumps(tree) if path.endswith((commit, "main", "v2")) else None
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "lab/prefs", "sha": commit, "siblings": siblings})
        data = (body or "").encode()
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if "prefs" in path else "RepoNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    server.shutdown()


def test_config_split_and_revision_pick_the_rows(hub, model, tmp_path):
    picks = "task=inspect data.config=large data.split=extra data.revision=v2"
    command(*arguments(tmp_path / "run", model, "lab/prefs", picks), **hub)
    assert Inspected(tmp_path / "run", model).texts == [
        chat_pair("large-extra.jsonl b", "007", "no")
    ]


def test_names_that_the_hub_lacks_are_refused(hub, model, pairs, tmp_path):
    output = command(*arguments(tmp_path / "run", model, "lab/none"), status=1, **hub)
    assert "data.path: lab/none" in output
    output = command(*arguments(tmp_path / "run", "lab/none", pairs), status=1, **hub)
    assert "model.path: lab/none" in output
