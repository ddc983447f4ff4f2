"""Token files, the cache, and the split into training and validation."""

import argparse
import gzip
import json
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from test_text_files import BYTES, TEXT, opened, read, write

from common.support.errors import UserError
from common.text import dataset, token_cache
from common.text.corpus import builtin_text
from common.text.dataset import open_dataset
from common.text.request import DataRequest, add_data_options
from common.text.tokenizer import END_OF_TEXT, Tokenizer
from common.text.tokens import TokenChain
from common.text.volume import training_bytes

TESTS = Path(__file__).parents[1]
REUSED = "tokens reused from the cache"
IDS = np.random.RandomState(0).randint(0, 257, 3000).astype("<u2")
PAIRS = Tokenizer("pairs", BYTES.vocab | {"aa": 257}, ["a a"])


def llmc(ids):
    return np.array([20240520, 1, len(ids), *[0] * 253], "<i4").tobytes() + ids.tobytes()


def split(*names, tokenizer=BYTES, by_bytes=False, **options):
    found = open_dataset(DataRequest(names, **options), tokenizer, 4, by_bytes)
    return tokenizer.decode(found.train), tokenizer.decode(found.validation)


def test_shards_of_every_layout_read_as_one_array(monkeypatch):
    monkeypatch.setattr(dataset, "IN_MEMORY_TOKENS", 0)
    write("d/0.bin", IDS[:700].tobytes())
    write("d/1.bin", llmc(IDS[700:701]))
    np.save("d/2.npy", IDS[701:2000].astype(np.int64))
    write("d/3.bin", IDS[2000:].astype("<u4").tobytes())
    write("d/readme.md", "About them.")
    tokens = opened("d").tokens
    assert np.array_equal(tokens, IDS)
    part, places = tokens[600:-100][50:], np.array([[0, 49, 50, 51], [1349, 1350, -1, 7]])
    assert isinstance(part, TokenChain) and len(part) == 2250
    assert np.array_equal(part[places], IDS[650:-100][places])
    with pytest.raises(IndexError):
        part[np.array([2250])]
    assert not list(Path("cache").rglob("*.bin"))
    from common.token_cache import load_corpus

    joined = load_corpus(["d"], None, BYTES).tokens
    assert isinstance(joined, np.ndarray) and np.array_equal(joined, IDS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.append(IDS, 999).astype("<u2").tobytes(), "holds the id 999"),
        ((IDS % 60).tobytes(), "single characters.*source text"),
        (IDS.tobytes()[:-1], "cut short"),
        (llmc(IDS)[:-2], "promises 3,000 tokens"),
    ],
    ids=["large id", "characters", "odd size", "short of its header"],
)
def test_wrong_tokens_are_refused(content, message):
    with pytest.raises(UserError, match=rf"a\.bin.*{message}"):
        opened(write("a.bin", content), tokenizer=PAIRS)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such limit to set")
def test_a_folder_may_have_more_files_than_can_be_open(monkeypatch):
    import resource

    monkeypatch.setattr("common.text.tokens.OPEN_SHARDS", 4)
    texts = [f"{number:03}" for number in range(100)]
    for text in texts:
        write(f"d/{text}.txt", text)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 50, limits[1])
    )
    try:
        assert read("d") == "<EOT>".join(texts)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_text_is_not_taken_for_tokens_by_its_name():
    assert read(write("a.bin", "plain words.")) == "plain words."


@pytest.mark.skipif(sys.platform == "win32", reason="its files are not sparse by default")
@pytest.mark.slow
def test_a_billion_tokens_are_not_read_and_a_bad_id_is_caught_when_it_is():
    for index in range(10):
        with Path(f"{index}.bin").open("wb") as file:
            file.truncate(2 * 10**8)
            file.seek(2 * 5000)
            file.write(b"\xff\x7f")
    tracemalloc.start()
    found = open_dataset(DataRequest(["."], val_tokens=1000), BYTES, 64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found.train) == 10**9 - 1000 and peak < 50e6
    with pytest.raises(UserError, match=r"3\.bin holds the id 32,767"):
        found.train[np.array([3 * 10**8 + 5000])]


def test_the_cache_is_reused_until_something_changes():
    def reused(**options):
        return REUSED in opened("a.txt", **options).notes

    write("a.txt", "first")
    assert [reused(), reused()] == [False, True]
    [tokens] = Path("cache").rglob("*.bin")
    for damaged in (b"", bytes(tokens.stat().st_size)):
        tokens.write_bytes(damaged)
        assert not reused() and read("a.txt") == "first"
    write("a.txt", "other")
    assert not any([reused(), reused(tokenizer=PAIRS), reused(encoding="cp1252")])


def test_a_corpus_that_failed_or_grew_redoes_only_what_is_new():
    write("d/a.txt", "a")
    write("d/b.txt", b"%PDF-")
    with pytest.raises(UserError):
        read("d")
    write("d/b.txt", "b")
    assert f"{REUSED} for 1 of 2 files" in opened("d").notes


def test_a_file_edited_while_it_is_read_leaves_no_tokens():
    real = token_cache.read_text

    def edited(*args):
        write("a.txt", "second")
        return real(*args)

    editing = mock.patch.object(token_cache, "read_text", edited)
    with editing, pytest.raises(UserError, match="changed while"):
        read(write("a.txt", "first"))
    assert read(write("a.txt", "first")) == "first"


def test_concurrent_runs_build_the_cache_once():
    write("a.txt", TEXT * 5000)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: opened("a.txt"), range(4)))
    assert sum(not result.notes for result in results) == 1
    assert all(bytes(result.tokens.tolist()) == TEXT.encode() * 5000 for result in results)


def test_a_full_cache_needs_no_writing(monkeypatch):
    read(write("a.txt", "kept"))
    monkeypatch.setattr(token_cache, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(token_cache, "time", mock.Mock(time=lambda: 1e12))
    with mock.patch("filelock.FileLock") as lock:
        lock().acquire.side_effect = OSError(30, "Read-only file system")
        assert read("a.txt") == "kept"
        with pytest.raises(UserError, match=r"Read-only.*GPTSPEED_CACHE"):
            read(write("b.txt", "new"))


def test_max_tokens_stops_the_reading(monkeypatch):
    monkeypatch.setattr(token_cache, "PIECE_CHARS", 50)
    text = "".join(f"{i} " for i in range(3000))
    names = write("a.txt", text), write("b.txt", b"%PDF-")
    assert read(*names, max_tokens=100) == text[:100]
    assert sum(file.stat().st_size for file in Path("cache").rglob("*.bin")) < 1000
    assert read(*names, max_tokens=5000) == text[:5000]
    assert read("a.txt") == text


def test_a_large_corpus_has_one_fingerprint_in_any_wrapping(monkeypatch):
    monkeypatch.setattr(dataset, "IN_MEMORY_TOKENS", 0)
    monkeypatch.setattr(dataset, "FINGERPRINT_WINDOWS", 2)
    texts = ["a" * 3000 + middle + "a" * 3000 for middle in "xy"]
    first, second = (opened(write("a.txt", text)).fingerprint for text in texts)
    assert second != first == opened(write("a.json", json.dumps(texts[:1]))).fingerprint


def test_the_ways_to_hold_text_out():
    write("a.txt", "abcdefghijklmnopqrst")
    write("v.txt", "UVWXYZ")
    assert split("a.txt") == ("abcdefghijklmnopqr", "st")
    assert split("a.txt", val_tokens=5) == ("abcdefghijklmno", "pqrst")
    assert split("a.txt", val_tokens=5, max_tokens=12) == ("abcdefg", "hijkl")
    assert split("a.txt", val_data=["v.txt"], val_tokens=3) == ("abcdefghijklmnopqrst", "UVW")
    with pytest.raises(UserError, match=r"found 20 tokens.*--val-tokens 16 needs 21"):
        split("a.txt", val_tokens=16)
    write("b.txt", "a" * 90 + "0123456789")
    assert split("b.txt", tokenizer=PAIRS)[1] == "456789"
    assert split("b.txt", tokenizer=PAIRS, by_bytes=True)[1] == "0123456789"


def test_validation_data_is_fingerprinted_and_an_overlap_is_reported():
    write("d/a.txt", TEXT)
    apart, copied = (
        open_dataset(DataRequest(["d"], val_data=[name]), BYTES, 4)
        for name in (write("v.txt", "other"), write("copy.gz", gzip.compress(TEXT.encode())))
    )
    assert apart.fingerprint != copied.fingerprint
    assert not apart.notes and "copy.gz is in both" in copied.notes[-1]


def test_the_size_of_the_training_text(monkeypatch):
    write("a.jsonl.gz", gzip.compress(b'{"id": "padding", "text": "0123456789"}\n' * 100))
    write("b.bin", IDS.tobytes())
    assert training_bytes(DataRequest(["a.jsonl.gz"])) == 900
    assert training_bytes(DataRequest(["b.bin"], val_data=["a.jsonl.gz"])) == 4 * 3000
    assert training_bytes(DataRequest(["b.bin"], max_tokens=100, val_tokens=10)) == 4 * 90


@pytest.mark.parametrize("cache_is_kept", [True, False])
def test_the_first_releases_tokens_come_back(cache_is_kept):
    shutil.copytree(TESTS / "formats/v1/text", ".", dirs_exist_ok=True)  # as it wrote them
    [record] = [json.loads(file.read_bytes()) for file in Path("cache").rglob("*.json")]
    if not cache_is_kept:
        shutil.rmtree("cache")
    found = open_dataset(DataRequest(["data/log.csv", "data/set"], reader=1), BYTES, 4)
    assert found.fingerprint == record["sha256"]
    assert (REUSED in found.notes) == cache_is_kept
    assert BYTES.decode(found.corpus.tokens).startswith("id,text\n")
    assert f"# A card\n{END_OF_TEXT}" in BYTES.decode(found.corpus.tokens)


def test_the_first_release_cut_an_endless_word_as_if_its_files_were_one_text(monkeypatch):
    monkeypatch.setattr(token_cache, "PIECE_CHARS", 20)
    names = write("a.txt", "a" * 99), write("b.txt", "a" * 99)
    whole = token_cache.encode_stream([END_OF_TEXT.join(["a" * 99] * 2)], PAIRS)
    tokens = opened(*names, tokenizer=PAIRS, reader=1).tokens
    assert np.array_equal(tokens, np.concatenate(list(whole)))
    assert REUSED in opened(*names, tokenizer=PAIRS, reader=1).notes


def test_flags_become_a_request(capsys):
    add_data_options(parser := argparse.ArgumentParser())
    flags = parser.parse_args(["--data", "a", "--data", "b", "--max-tokens", "1e9"])
    assert DataRequest.from_flags(flags) == DataRequest(("a", "b"), max_tokens=10**9)
    for codec in ("hex", "punycode"):
        with pytest.raises(SystemExit):
            parser.parse_args(["--encoding", codec])
        assert f"'{codec}' is not a text encoding" in capsys.readouterr().err


@pytest.mark.slow
def test_prepare_fills_the_cache_without_torch():
    script = TESTS.parent / "scripts" / "prepare.py"
    flags = ["--data", write("a.txt", "x" * 1200), "--tokenizer", "bytes"]
    command = [sys.executable, "-X", "importtime", script, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "1,200 tokens" in done.stdout and " torch\n" not in done.stderr
    assert REUSED in opened("a.txt").notes


@pytest.mark.parametrize("name", ["{}.jsonl", "wiki-{}.txt", "{}/part.txt"])
def test_a_folder_of_splits_validates_on_its_validation_split(name):
    for part in ("train", "validation", "test"):
        text = f"The {part} text."
        write("d/" + name.format(part), json.dumps({"text": text}) if "json" in name else text)
    assert split("d", val_data=["d"]) == ("The train text.", "The validation text.")


def test_a_training_file_is_never_found_for_validation():
    write("d/a.txt", "The first.")
    write("d/b.txt", "The second.")
    for data, val_data in [("d", "d/b.txt"), ("d/a.txt", "d"), ("d/*.txt", "d/b*")]:
        assert split(data, val_data=[val_data]) == ("The first.", "The second.")
    with pytest.raises(UserError, match="is also training data"):
        split("d", val_data=["d"])


def test_validation_text_inside_the_training_text_is_reported():
    def warns(*names, **options):
        notes = open_dataset(DataRequest(names, **options), BYTES, 4).notes
        return any("flatter" in note for note in notes)

    lines = builtin_text().splitlines()[:300]
    write("all.txt", "\n".join(lines))
    write("start.txt", "\n".join(lines[:200]))
    write("end.txt", "\n".join(lines[250:]))
    write("all.json", json.dumps(lines))
    write("shuffled.json", json.dumps(lines[::-7]))
    assert warns("all.txt", val_data=["end.txt"]) and warns("all.txt", "end.txt", "end.txt")
    assert warns("all.json", val_data=["shuffled.json"])
    assert not warns("start.txt", val_data=["end.txt"]) and not warns("all.txt")


@pytest.mark.slow
def test_numbers_that_are_not_tokens_get_a_warning(gpt2_tokenizer):
    def doubts(numbers):
        notes = opened(write("a.bin", numbers.tobytes()), tokenizer=gpt2_tokenizer).notes
        return " ".join(note for note in notes if "unlikely" in note)

    random, text = np.random.RandomState(0), builtin_text()[:40_000]
    ids = gpt2_tokenizer.encode(text)
    assert "the id 0" in doubts(np.zeros(5000, "<u2"))
    for floats in (random.rand(5000), random.randn(5000) / 50, ids):
        assert "floats" in doubts(floats.astype("<f2"))
    assert "8-bit" in doubts(np.unique(list(text), return_inverse=True)[1].astype("u1"))
    for real in (ids, gpt2_tokenizer.encode(TEXT * 99), random.randint(50257, size=9999)):
        assert not doubts(real.astype("<u2"))


def test_a_resumed_run_reads_by_the_rules_that_it_began_with():
    write("a.json", json.dumps({"columns": ["label", "text"], "data": [["sea", "A boat."]]}))
    write("a.tsv", 'id\ttext\n1\t"One\n2\tTwo"\n')
    write("d/train.txt", "Trains.")
    write("d/val.txt", "Validates.")
    write("b.csv", "line,kind\nIt was calm.,story\nSail on.,order\n")
    names = "a.json", "a.tsv", "d"
    for _ in range(2):  # no version may take another's tokens from the cache
        assert read(*names) == "A boat.<EOT>One\n2\tTwo<EOT>Trains."
        assert read(*names, reader=3) == 'A boat.<EOT>"One<EOT>Two"<EOT>Trains.'
        assert read(*names, reader=2) == "sea\nA boat.<EOT>One\n2\tTwo<EOT>Trains.<EOT>Validates."
        assert (read("b.csv"), read("b.csv", reader=3)) == ("It was calm.<EOT>Sail on.", "order")
