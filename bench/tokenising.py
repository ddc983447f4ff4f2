"""Time and memory of tokenising a large corpus, and of starting again from the cache."""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from os import environ
from pathlib import Path

import psutil

from common.support.errors import UserError
from common.text.corpus import builtin_text, find_sources
from common.text.documents import Tally, read_text
from common.text.request import DataRequest
from common.text.tokenizer import END_OF_TEXT

from .launch import ROOT, progress, table

# What a training script does before it builds the model.
LOAD = """import sys
sys.path.insert(0, sys.argv[1])
from common.text.dataset import open_dataset
from common.text.request import DataRequest
from common.text.tokenizer import load_tokenizer
print(len(open_dataset(DataRequest(sys.argv[2:]), load_tokenizer("gpt2"), 1024).corpus.tokens))"""
DOCUMENT_CHARS = 4000  # about a web page
ROW_GROUP_DOCUMENTS = 25_000
SHARDS, SHARD_TOKENS = 100, 10**8


def measure_tokenising(megabytes: Sequence[int], data: Sequence[str] | None) -> list[dict]:
    """A result for each size. The last also has the start on ready-made shards."""
    request = DataRequest(data or ())
    blocks = (b for s in find_sources(request.data)[0] for b in read_text(s, request, Tally()))
    text = "".join(map(str, blocks)).replace(END_OF_TEXT, "\n") or builtin_text()
    lines = text.splitlines(keepends=True)
    results: list[dict] = []
    rows = []
    for size in megabytes:
        progress(f"tokenising {size:,} MB")
        plain, parquet = (_measure(name, lines, size) for name in ("a.txt", "a.parquet"))
        results.append({"megabytes": size, **plain, "parquet": parquet})
        plain_seconds = plain["first"]["seconds"] - plain["built_in"]["seconds"]
        for kind, result in (("text", plain), ("Parquet", parquet)):
            idle, first, again = result.values()
            rate = plain_seconds / (first["seconds"] - idle["seconds"])
            times = f"{first['seconds']:.1f} s", f"{rate:.0%}"
            memory = f"{(first['peak_bytes'] - idle['peak_bytes']) / 1e6:.0f} MB"
            cached = f"{again['seconds'] - idle['seconds']:+.2f} s"
            rows.append((f"{size:,} MB of {kind}", f"{first['tokens']:,}", *times, memory, cached))
    header = ("Data", "Tokens", "First start", "Of text's rate", "Memory above idle")
    print(f"\n{table((*header, 'Cached start, extra'), rows)}", flush=True)
    if results and sys.platform != "win32":  # there the shards would really take 20 GB
        results[-1]["shards"] = shards = _measure_shards()
        print(
            f"\n{shards['tokens']:,} tokens in {SHARDS} sparse shards start in "
            f"{shards['seconds']:.1f} s, with a peak of {shards['peak_bytes'] / 1e6:.0f} MB."
        )
    return results


def _measure(name: str, lines: list[str], megabytes: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        texts = _shuffled(list(lines), megabytes * 10**6)
        if path.suffix == ".parquet":
            _write_parquet(path, texts)
        else:
            with path.open("wb") as file:
                file.writelines(text.encode() for text in texts)
        idle = _load(folder)
        time.sleep(3)  # a file that has only just changed is always hashed anew
        first = _load(folder, path)
        time.sleep(3)
        _load(folder, path)  # the second start checks the cache's checksum, and remembers it
        return {"built_in": idle, "first": first, "cached": _load(folder, path)}


def _measure_shards() -> dict:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index:03}.bin") for index in range(SHARDS)]
        for path in paths:
            with path.open("wb") as file:
                file.truncate(2 * SHARD_TOKENS)
        return _load(folder, *paths)


def _shuffled(lines: list[str], size: int) -> Iterator[str]:
    shuffler = random.Random(0)
    while size > 0:
        shuffler.shuffle(lines)
        yield (text := "".join(lines))
        size -= len(text.encode())


def _write_parquet(path: Path, texts: Iterator[str]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    documents = (t[i : i + DOCUMENT_CHARS] for t in texts for i in range(0, len(t), DOCUMENT_CHARS))
    with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
        while group := list(islice(documents, ROW_GROUP_DOCUMENTS)):
            writer.write_table(pa.table({"text": group}))


def _load(cache: str, *paths: Path) -> dict:
    start, peak = time.perf_counter(), 0
    words = [sys.executable, "-c", LOAD, str(ROOT), *map(str, paths)]
    child = psutil.Popen(words, env=environ | {"GPTSPEED_CACHE": cache}, stdout=subprocess.PIPE)
    while child.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, child.memory_info().rss)
        time.sleep(0.02)
    seconds, output = time.perf_counter() - start, child.communicate()[0]
    if not output:
        raise UserError("Tokenising failed: see the message above.")
    return {"seconds": seconds, "peak_bytes": peak, "tokens": int(output)}
