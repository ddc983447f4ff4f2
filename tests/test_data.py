"""From the reader's files to tokens and batches."""

import gzip
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import corpus, download, textfile, token_cache
from common.config import Speedups
from common.data import TrainingData
from common.distributed import World
from common.support.errors import UserError
from common.text.token_cache import Corpus, encode_stream, load_corpus
from common.text.tokenizer import END_OF_TEXT, load_tokenizer
from helpers import CPU, QUICK, TUNED, spawn

TEXT = "Café “naïve” 日本語 🙂\n\n  indented\u2028line\nend\n"


def read(*names, encoding=None):
    """The text that training would see."""
    tokens = load_corpus([str(name) for name in names], encoding, load_tokenizer("bytes")).tokens
    return b"".join(b"<EOT>" if t == 256 else bytes([t]) for t in tokens.tolist()).decode()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-8+", "utf-16-le+", "utf-16-be+", "utf-32-le+"])
def test_every_way_of_saving_gives_the_same_text(codec, line_end, pack, monkeypatch):
    monkeypatch.setattr(textfile, "BLOCK_BYTES", 7)  # cuts through characters and CRLF pairs
    bom = "\ufeff" if codec.endswith("+") else ""
    saved = (bom + TEXT.replace("\n", line_end)).encode(codec.rstrip("+"))
    assert read(write("a.txt", pack(saved))) == TEXT


def test_another_encoding_is_named_with_its_position(monkeypatch):
    monkeypatch.setattr(textfile, "BLOCK_BYTES", 5)
    write("old.txt", "one\r\ntwo\r\ncafé au lait".encode("latin-1"))
    with pytest.raises(UserError, match=r"old\.txt.*position 13 \(line 3\).*--encoding"):
        read("old.txt")
    assert read("old.txt", encoding="cp1252") == "one\ntwo\ncafé au lait"


def test_the_locale_plays_no_part():
    write("a.txt", TEXT * 10)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = [*QUICK, "--data", "a.txt", "--dry-run", "--sample-tokens", 40]
    assert f"{len(TEXT.encode()) * 10} tokens" in spawn(TUNED, *flags, env=ascii_only).ok().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \n", "is empty"),
        ("a.txt", bytes(range(256)) * 4, "binary"),
        ("a.txt", b"%PDF-1.7 and so on", "a PDF"),
        ("a.txt", "plain words".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.gz", gzip.compress(b"words " * 999)[:-9], "damaged gzip"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3, is not valid JSON"),
        ("a.jsonl", b'{"content": "a"}', "line 1, has no .text. field.*content"),
        ("a.jsonl", b'{"text": null}', "line 1, has no .text. field"),
        ("a.json", b'[\n{"text": "a"}\n]', "one object on each line"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_and_leave_no_tokens(name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(write(name, content))
    assert {path.suffix for path in Path("cache").rglob("*.*")} <= {".lock"}


def test_missing_and_unreadable_files_are_named():
    with pytest.raises(UserError, match=r"nowhere\.txt: no such file"):
        read("nowhere.txt")
    write("secret.txt", "x")
    denied = mock.patch.object(Path, "open", side_effect=PermissionError(13, "Permission denied"))
    with denied, pytest.raises(UserError, match=r"secret\.txt: Permission denied"):
        read("secret.txt")


def test_documents_are_joined_in_a_stable_order():
    records = [{"text": "j1\r\nx\u2028y", "id": 1}, {"text": ""}, {"text": "j2"}]
    write("d/b.jsonl", "\n\n".join(json.dumps(r, ensure_ascii=False) for r in records))
    write("d/sub/c.TXT.gz", gzip.compress(b"c"))
    for name, text in {"a.md": "a", "empty.txt": "", ".hidden.txt": "no", "p.png": "no"}.items():
        write(f"d/{name}", text)
    assert read(write("z.py", "z"), "d") == "z<EOT>a<EOT>j1\nx\u2028y<EOT>j2<EOT>c"
    assert "p.png" in load_corpus(["d"], None, load_tokenizer("bytes")).notes[0]


def test_odd_but_valid_text(gpt2_tokenizer):
    assert read(write("a.txt", f"a\x00b{END_OF_TEXT}c")) == "a\x00b<EOT>c"
    assert read(write("a.jsonl", r'{"text": "half \ud83d"}')) == "half \ufffd"
    write("spaces.txt", " " * 1_100_000 + "x")  # tiktoken panics on this in one piece
    tokens = load_corpus(["spaces.txt"], None, gpt2_tokenizer).tokens
    assert sum(len(gpt2_tokenizer.token_bytes(t)) for t in tokens.tolist()) == 1_100_001


@pytest.mark.parametrize("padding", [0, 2**20 - 130, 2**20 - 100])
def test_gutenbergs_header_and_licence_are_dropped(padding):
    body = "x" * padding + "\nThe story.\n"
    book = "Title\n*** START OF THE PROJECT GUTENBERG EBOOK X ***\n{}"
    book += "*** END OF THE PROJECT GUTENBERG EBOOK X ***\nLicence\n"
    write("a.txt", book.format(body) + book.format("Another.\n"))
    assert read("a.txt") == body + "Another.\n"
    assert "Gutenberg" in load_corpus(["a.txt"], None, load_tokenizer("bytes")).notes[-1]


FRAGMENTS = ["a", "The", " ", "  ", "\n", "\n\n", "\t", "'s", "'", "1", ".", ",", "é", "語", "。"]
FRAGMENTS += ["🙂", "\xa0", "\x1c", "_", "<|", END_OF_TEXT]


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=4), min_size=30, max_size=90))
def test_streaming_gives_the_tokens_of_the_whole_text(gpt2_tokenizer, groups):
    blocks = ["".join(group) + "x." for group in groups]  # a safe cut within each piece's reach
    with mock.patch.object(token_cache, "PIECE_CHARS", 40):
        streamed = np.concatenate(list(encode_stream(blocks, gpt2_tokenizer)))
    assert streamed.tolist() == gpt2_tokenizer.encode("".join(blocks)).tolist()


def test_the_tokenizer_agrees_with_transformers(gpt2_tokenizer, tmp_path):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained("openai-community/gpt2")
    text = corpus.builtin_text()[:20_000] + END_OF_TEXT + TEXT
    assert gpt2_tokenizer.encode(text).tolist() == theirs(text)["input_ids"]
    theirs.save_pretrained(tmp_path / "folder")
    assert load_tokenizer("folder").fingerprint == gpt2_tokenizer.fingerprint


def test_the_built_in_corpus_repeats_no_paragraph():
    paragraphs = corpus.builtin_text().split("\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_the_cache_is_reused_until_something_changes(gpt2_tokenizer):
    def reused(tokenizer=gpt2_tokenizer, encoding=None):
        return "tokens reused from the cache" in load_corpus(["a.txt"], encoding, tokenizer).notes

    write("a.txt", "first")
    assert [reused(), reused()] == [False, True]
    [tokens] = Path("cache").rglob("*.bin")
    tokens.write_bytes(b"")
    assert not reused()
    write("a.txt", "other")
    assert not any([reused(), reused(load_tokenizer("bytes")), reused(encoding="cp1252")])


def test_concurrent_runs_build_the_cache_once():
    write("a.txt", TEXT * 5000)
    tokenizer = load_tokenizer("bytes")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: load_corpus(["a.txt"], None, tokenizer), range(4)))
    assert sum(not result.notes for result in results) == 1
    assert all(bytes(result.tokens.tolist()) == TEXT.encode() * 5000 for result in results)


@pytest.fixture
def server():
    asked, done = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(404 if self.path == "/missing" else 200)
            self.send_header("Content-Type", "text/html" if self.path == "/page" else "text/plain")
            self.send_header("Content-Length", "99" if self.path in ("/cut", "/stall") else "5")
            self.end_headers()
            self.wfile.write(b"hello")
            if self.path == "/stall":
                done.wait(30)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{httpd.server_port}", asked=asked)
        done.set()
        httpd.shutdown()


def test_a_download_is_made_once(server, monkeypatch):
    monkeypatch.setitem(corpus.NAMED_TEXTS, "middlemarch", f"{server.url}/book.txt")
    assert read(f"{server.url}/book.txt") == read("middlemarch") == "hello"
    assert server.asked == ["/book.txt"]


@pytest.mark.parametrize(
    ("path", "message"),
    [("missing", "404"), ("cut", "broke"), ("stall", "timed out"), ("page", "web page")],
)
def test_a_failed_download_leaves_nothing(server, path, message, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 2)
    with pytest.raises(UserError, match=message):
        read(f"{server.url}/{path}")
    assert {file.suffix for file in Path("cache/downloads").iterdir()} <= {".lock"}


def test_an_unreachable_hub_names_the_offline_routes(server):
    env = {"HF_ENDPOINT": server.url, "HF_HOME": str(Path("hub").resolve())}  # it refuses HEAD
    spawn(TUNED, "--dry-run", env=env).refused("--tokenizer bytes", "vocab.json", "HF_ENDPOINT")


def test_batches_cover_an_epoch_once_and_ranks_take_slices():
    tokens = Corpus(np.arange(108, dtype=np.uint16), "", "", [])  # 24 training windows of 4
    cfg = SimpleNamespace(
        context_length=4, batch_size=6, micro_batch_size=3, seed=1, speedups=Speedups()
    )

    def starts(step, rank=0, size=1):
        batches = TrainingData(tokens, cfg, World(CPU, rank, size)).micro_batches(step)
        assert all(torch.equal(targets, inputs + 1) for inputs, targets in batches)
        return [start for inputs, _ in batches for start in inputs[:, 0].tolist()]

    first, second = (
        [s for step in steps for s in starts(step)] for steps in ((1, 2, 3, 4), (5, 6, 7, 8))
    )
    assert sorted(first) == sorted(second) == list(range(0, 96, 4))
    assert first != second
    assert starts(3) == starts(3, 0, 2) + starts(3, 1, 2)
