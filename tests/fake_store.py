"""A small stand-in for Google Cloud Storage's JSON API. Objects can only be put whole."""

import base64
import fcntl
import json
import os
import re
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

BUCKET = "bucket"


class FakeStore(ThreadingHTTPServer):
    daemon_threads, request_queue_size = True, 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.uploads, self.generations = {}, {}, count(1)
        self.unsupported, self.lock = [], threading.Lock()
        self.down_until = self.slow_until = 0.0  # By `time.monotonic`.
        self.trigger = None  # (method, part of a request's path, seconds): an outage starts there.
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """Clients get killed here."""

    def read(self, name):
        return self.objects[name][1]

    def describe(self, name):
        generation, data = self.objects[name]
        checksum = base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode()
        facts = {"kind": "storage#object", "bucket": BUCKET, "name": name, "crc32c": checksum}
        times = dict.fromkeys(("timeCreated", "updated"), "2025-01-01T00:00:00.000Z")
        return facts | times | {"size": str(len(data)), "generation": str(generation)}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        server = self.server
        with server.lock:
            method, part, seconds = server.trigger or ("", "", 0)
            if (
                method == self.command
                and part.encode() in unquote(self.path).encode() + self.body[:600]
            ):
                server.down_until, server.trigger = time.monotonic() + seconds, None
            is_down = time.monotonic() < server.down_until
            status, body, *headers = error(503) if is_down else self.answer(url.path)
        time.sleep(0.3 * (time.monotonic() < server.slow_until))
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in [
            ("Content-Length", len(body)),
            ("Content-Type", "application/json"),
            *headers,
        ]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = serve

    def answer(self, path):
        bucket, objects, name = re.fullmatch(r".*?/b/([^/]+)(/o)?/?(.*)", path).groups()
        if bucket != BUCKET:
            return error(404)
        if path.startswith("/upload"):
            return self.upload()
        if self.command == "GET" and not name:
            return (200, self.listing() if objects else {"name": BUCKET, "kind": "storage#bucket"})
        if self.command not in ("GET", "DELETE"):  # Such as a copy, which is how folders "move".
            self.server.unsupported.append(f"{self.command} {path}")
            return error(400)
        return self.one_object(unquote(name))

    def one_object(self, name):
        if name not in self.server.objects:
            return error(404)
        if refusal := self.precondition(name):
            return refusal
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b""
        if self.query.get("alt") != "media":
            return 200, self.server.describe(name)
        generation, data = self.server.objects[name]
        headers = [("x-goog-generation", generation), ("x-goog-metageneration", 1)]
        if not (wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, *headers
        start = int(wanted[1]) if wanted[1] else max(0, len(data) - int(wanted[2]))
        part = data[start : int(wanted[2]) + 1 if wanted[1] and wanted[2] else None]
        span = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return (206, part, *headers, ("Content-Range", span)) if part else error(416)

    def precondition(self, name):
        generation = str(self.server.objects.get(name, (0,))[0])
        if self.query.get("ifGenerationMatch", generation) != generation:
            return error(412)
        return (304, b"") if self.query.get("ifGenerationNotMatch") == generation else None

    def listing(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        start, end = self.query.get("startOffset", ""), self.query.get("endOffset", "\U0010ffff")
        items, folders = [], set()
        for name in sorted(
            n for n in self.server.objects if n.startswith(prefix) and start <= n < end
        ):
            if delimiter and delimiter in name[len(prefix) :]:
                folders.add(name[: name.index(delimiter, len(prefix)) + 1])
            else:
                items.append(self.server.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def upload(self):
        kind, name, data = self.query.get("uploadType"), self.query.get("name"), self.body
        if number := self.query.get("upload_id"):
            name, received = self.server.uploads[number]
            received += data
            if self.command == "DELETE":
                return 499, b""
            if self.headers["Content-Range"].endswith("*"):
                return 308, b"", ("Range", f"bytes=0-{len(received) - 1}")
            data = bytes(received)
        elif kind == "resumable":
            number = str(next(self.server.generations))
            self.server.uploads[number] = (name or json.loads(data)["name"], bytearray())
            return (
                200,
                {},
                ("Location", f"{self.server.url}/upload/b/{BUCKET}/o?upload_id={number}"),
            )
        elif kind == "multipart":
            boundary = (
                b"\n--" + self.headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
            )
            facts, data = (p.partition(b"\n\n")[2] for p in (b"\n" + data).split(boundary)[1:3])
            name = json.loads(facts)["name"]
        if refusal := self.precondition(name):
            return refusal
        self.server.objects[name] = (next(self.server.generations), data)
        return 200, self.server.describe(name)


def error(status):
    return status, {"error": {"code": status, "message": f"Status {status}"}}


def isolate():
    """A store that Google's clients are pointed at. The process must have only loopback."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run it under unshare --net."
    with socket.socket() as probe:  # A new namespace's loopback is down.
        fcntl.ioctl(probe, 0x8914, struct.pack("16sH14x", b"lo", 0x41))
    store = FakeStore()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(STORAGE_EMULATOR_HOST=store.url, TENSORSTORE_GCS_HTTP_URL=store.url)
    os.environ.update(NO_GCE_CHECK="true", FSSPEC_GCS_TOKEN="anon")
    return store
