"""URLs and the Hub, against a server on the loopback address."""

import gzip
import hashlib
import http.server
import json
import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from test_text_files import read

from common.support.errors import UserError
from common.text import corpus, download, hub

PACKED = gzip.compress(b"hello")
REPLIES = {  # headers and body
    "/book.txt": ([("Content-Length", "5")], b"hello"),
    "/packed": ([("Content-Encoding", "gzip")], PACKED),
    "/doubled": ([("Content-Length", "5")] * 2, b"hello"),
    "/two-lengths": ([("Content-Length", "5"), ("Content-Length", "4")], b"hello"),
    "/cut": ([("Content-Length", "99")], b"hello"),
    "/cut-packed": ([("Content-Encoding", "gzip")], PACKED[:-4]),
    "/stall": ([("Content-Length", "99")], b"hello"),
    "/page": ([("Content-Type", "Text/HTML")], b"hello"),
    "/untyped-page": ([], b"\n<!DOCTYPE html><p>Log in"),
    "/empty": ([], b""),
}
DATA_SET = {f"data/{n}.jsonl": b'{"text": "%s"}' % (n.encode() * 10) for n in "abc"}
DATA_SET |= {"README.md": b"A card.", "data/deep/d.jsonl": b'{"text": "d"}'}
COMMIT = "1" * 40


def hub_reply(path):
    if "/tree/" in path:
        files = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in DATA_SET.items()]
        return [], json.dumps(files).encode()
    if "/api/" in path:
        return [], json.dumps({"id": "me/set", "sha": COMMIT}).encode()
    body = DATA_SET[path.split("/", 6)[6]]
    tag = hashlib.sha256(body).hexdigest()
    return [("ETag", tag), ("X-Repo-Commit", COMMIT), ("Content-Length", len(body))], body


@pytest.fixture
def server():
    asked, busy, done = [], [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(path := self.path.partition("?")[0])
            if "/me/silent" in path:
                done.wait(30)
                return
            reply = hub_reply(path) if "/me/set" in path else REPLIES.get(path)
            refusal = 429 if "/me/busy" in path else 403 if "/me/gated" in path else 404
            if busy and "/me/set" in path:
                reply, refusal = None, busy.pop()
            self.send_response(200 if reply else refusal)
            locked = [("X-Error-Code", "GatedRepo")] * ("/me/gated-model" in path)
            headers, body = reply or (locked, b"")
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")
            if path == "/stall":
                done.wait(30)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{httpd.server_port}", asked=asked, busy=busy)
        done.set()
        httpd.shutdown()


@pytest.fixture
def local_hub(server, monkeypatch):
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    server.waits = []
    monkeypatch.setattr(_http, "time", mock.Mock(wraps=time, sleep=server.waits.append))
    return server


def test_a_download_is_made_once(server, monkeypatch):
    monkeypatch.setitem(corpus.NAMED_TEXTS, "middlemarch", f"{server.url}/book.txt")
    assert read(f"{server.url}/book.txt") == read("middlemarch") == "hello"
    assert server.asked == ["/book.txt"]
    assert read(f"{server.url}/packed") == read(f"{server.url}/doubled") == "hello"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "404"),
        ("cut", "broke"),
        ("cut-packed", "ended before"),
        ("stall", "timed out"),
        ("page", "web page"),
        ("untyped-page", "web page"),
        ("empty", "empty reply"),
        ("two-lengths", "multiple unmatching values"),
    ],
)
def test_a_failed_download_leaves_nothing(server, path, message, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5 if path == "stall" else 20)
    with pytest.raises(UserError, match=message):
        read(f"{server.url}/{path}")
    assert {file.suffix for file in Path("cache/downloads").iterdir()} <= {".lock"}


@pytest.mark.slow
def test_only_the_needed_files_of_a_data_set_are_fetched(local_hub):
    address, expected = "hf://datasets/me/set/data/*.jsonl", "a" * 10 + "<EOT>bbbb"
    assert read(address, max_tokens=15) == expected
    fetched = {Path(path).name for path in local_hub.asked if "/resolve/" in path}
    assert fetched == {"a.jsonl", "b.jsonl"}
    local_hub.asked.clear()
    assert read(address, max_tokens=15) == expected and not local_hub.asked
    assert read(address).endswith("c" * 10)
    assert read("hf://datasets/me/set") == read(address) + "<EOT>d"
    with pytest.raises(UserError, match=r"No file matches.*data/a\.jsonl"):
        read("hf://datasets/me/set/*.parquet")


@pytest.mark.parametrize(
    ("name", "message"),
    [("busy", "Too Many Requests"), ("gated", "403.*hf auth login"), ("silent", "timed out")],
)
def test_the_hubs_refusal_is_passed_on(local_hub, name, message, monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.3 if name == "silent" else 20)
    with pytest.raises(UserError, match=message):
        read(f"hf://datasets/me/{name}/*.jsonl")
    with pytest.raises(UserError, match=message):
        hub.hub_file(f"me/{name}", "vocab.json", "")


def test_a_gated_model_is_explained(local_hub):
    with pytest.raises(UserError, match=r"gated, accept its terms.*hf auth login"):
        hub.hub_file("me/gated-model", "config.json", "")


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(local_hub, status):
    local_hub.busy += [status] * 3
    assert list(hub.data_set_files("hf://datasets/me/set/*.md")[2]) == ["README.md"]
    local_hub.busy += [status] * 3
    assert hub.hub_file("me/set", "README.md", "", repo_type="dataset").read_bytes() == b"A card."
    assert local_hub.waits and not local_hub.busy


def test_a_hub_that_cannot_be_reached_is_not_waited_for(local_hub, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # it never listens, so connections are refused
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(local_hub.url, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        with pytest.raises(UserError, match=r"refused\)\. Work offline"):
            hub.hub_file("me/set", "README.md", "Work offline.")
    assert not local_hub.waits
