"""From plain files and folders to tokens."""

import bz2
import gzip
import json
import lzma
import os
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.support.errors import UserError
from common.text import corpus, token_cache
from common.text.dataset import open_corpus
from common.text.readers import textfile
from common.text.request import DataRequest
from common.text.token_cache import encode_stream
from common.text.tokenizer import END_OF_TEXT, load_tokenizer

TEXT = "Café “naïve” 日本語 🙂\n\n  indented\u2028line\nend\n"
BYTES = load_tokenizer("bytes")


def opened(*names, tokenizer=BYTES, **options):
    return open_corpus(DataRequest([str(name) for name in names], **options), tokenizer)


def read(*names, **options):
    """The text that training would see."""
    return BYTES.decode(opened(*names, **options).tokens).replace(END_OF_TEXT, "<EOT>")


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd])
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
        ("a.zst", zstd(b"words " * 999)[:-3], "damaged zstd"),
        ("a.xz", lzma.compress(b"words " * 999)[:-9], "damaged xz"),
        ("a.bz2", bz2.compress(b"words " * 999)[:-9], "damaged bzip2"),
        ("a.jsonl", b'{"text": null}', "no text in the field 'text'"),
        ("a.json", b'[\n{"text": "a"},\n', "cut short"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3, is not valid CSV"),
        ("a.csv", b"id,text\n1,a\n2,b\n3,c, d\n", "line 4, has 3 cells"),
        ("a.csv", b"text,text\na,b\n", "two columns"),
        ("a.csv", b"1,It was a fine day.\n2,It was not.\n", "no header"),
        ("a.csv", b"It was a fine day\nIt was not\n", "no header"),
        ("a.parquet", b"PAR1\x15 and no more", "cut short"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.txt", "одна строка".encode()[:-1], "ends inside a character: it is cut short"),
        ("a.txt", "одна".encode() + b"\xff" + "строка".encode(), "position 8 .line 1.*--encoding"),
        ("a.dat", np.tile(np.arange(60, dtype="<u2"), 9).tobytes(), "binary"),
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
    assert "p.png" in opened("d").notes[0]


@pytest.mark.slow
def test_odd_but_valid_text(gpt2_tokenizer):
    assert read(write("a.txt", f"a\x00b{END_OF_TEXT}c")) == "a\x00b<EOT>c"
    assert read(write("a.jsonl", r'{"text": "half \ud83d"}')) == "half \ufffd"
    write("spaces.txt", " " * 1_100_000 + "x")  # tiktoken panics on this in one piece
    tokens = opened("spaces.txt", tokenizer=gpt2_tokenizer).tokens
    assert sum(len(gpt2_tokenizer.token_bytes(t)) for t in tokens.tolist()) == 1_100_001


@pytest.mark.parametrize("padding", [0, 2**20 - 130, 2**20 - 100])
def test_gutenbergs_header_and_licence_are_dropped(padding):
    body = "x" * padding + "\nThe story.\n"
    book = "Title\n*** START OF THE PROJECT GUTENBERG EBOOK X ***\n{}"
    book += "*** END OF THE PROJECT GUTENBERG EBOOK X ***\nLicence\n"
    write("a.txt", book.format(body) + book.format("Another.\n"))
    assert read("a.txt") == body + "Another.\n"
    assert "Gutenberg" in opened("a.txt").notes[-1]


FRAGMENTS = ["a", "The", " ", "  ", "\n", "\n\n", "\t", "'s", "'", "1", ".", ",", "é", "語", "。"]
FRAGMENTS += ["🙂", "\xa0", "\x1c", "_", "<|", END_OF_TEXT]


@pytest.mark.slow
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=4), min_size=30, max_size=90))
def test_streaming_gives_the_tokens_of_the_whole_text(gpt2_tokenizer, groups):
    blocks = ["".join(group) + "x." for group in groups]  # a safe cut within each piece's reach
    with mock.patch.object(token_cache, "PIECE_CHARS", 40):
        streamed = np.concatenate(list(encode_stream(blocks, gpt2_tokenizer)))
    assert streamed.tolist() == gpt2_tokenizer.encode("".join(blocks)).tolist()


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("codec", "text"),
    [
        ("cp1252", "She said “no” at the café, and left."),
        ("cp1250", "Zażółć gęślą jaźń, powiedział latarnik i poszedł spać."),
        ("cp1251", "Смотритель маяка считал чаек, а потом пошёл дождь."),
        ("gbk", "今天天气很好，我们一起去海边看灯塔。"),
        ("big5", "今天天氣很好，我們一起去海邊看燈塔。"),
        ("cp932", "今日は天気がよいので、灯台を見に行きました。"),
        ("cp949", "오늘은 날씨가 좋아서 등대를 보러 갔습니다."),
    ],
)
@pytest.mark.parametrize("lines", [20, 2000])
def test_the_advised_encoding_gives_the_text(codec, text, lines):
    write("a.txt", f"{text}\n".encode(codec) * lines)
    with pytest.raises(UserError) as caught:
        read("a.txt")
    advised, shown = re.search(
        r'--encoding (\S+) if it should read "(.*?)"', str(caught.value)
    ).groups()
    assert shown in text
    assert read("a.txt", encoding=advised) == f"{text}\n" * lines


@pytest.mark.skipif(os.name == "nt", reason="Windows has neither such pipes nor such names")
def test_pipes_are_skipped_and_names_cannot_command_the_terminal():
    write("d/a.txt", "a")
    write("d/\x1b[2J.png", "")
    os.mkfifo("d/pipe.txt")
    notes = " ".join(opened("d").notes)
    assert "pipe.txt" in notes and r"\x1b[2J" in notes and "\x1b" not in notes
    for name, shown in [("~nosuchuser/x", "'~nosuchuser/x'"), ("a b\x1b", r"'a b\x1b'")]:
        with pytest.raises(UserError, match=re.escape(f"--data {shown}: no such file")):
            read(name)


def test_a_pattern_is_expanded_where_no_shell_has():
    for name in ("b.txt", "a.txt", "c.md", "d/e/f.txt", "[a].txt"):
        write(name, name)
    assert read("?.txt") == "a.txt<EOT>b.txt"
    assert read("d/**") == read("d/**/*.txt") == read("[d]") == "d/e/f.txt"
    assert read("[a].txt") == "[a].txt"  # a file of that very name wins
    with pytest.raises(UserError, match="no such file"):
        read("*.csv")


@pytest.mark.parametrize("data", ["", [""]])
def test_an_empty_name_is_not_the_built_in_corpus(data):
    with pytest.raises(UserError, match="no such file"):
        open_corpus(DataRequest(data), BYTES)
