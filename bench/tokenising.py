"""Time and memory of tokenising a large corpus, and of starting again from the cache."""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from os import environ
from pathlib import Path

import psutil

from common.support.errors import UserError
from common.text.corpus import builtin_text, find_sources, read_corpus

from .launch import ROOT, progress, table

# What a training script does before it builds the model.
LOAD = """import sys
sys.path.insert(0, sys.argv[1])
from common.text.token_cache import load_corpus
from common.text.tokenizer import load_tokenizer
print(len(load_corpus(sys.argv[2:], None, load_tokenizer("gpt2")).tokens))"""


def measure_tokenising(megabytes: Sequence[int], data: Sequence[str] | None) -> list[dict]:
    sources = find_sources(data or [])[0]
    text = "".join(read_corpus(sources, None, int, int)) or builtin_text()
    results: list[dict] = []
    for size in megabytes:
        with tempfile.TemporaryDirectory() as folder:
            progress(f"tokenising {size:,} MB")
            path = Path(folder, "corpus.txt")
            _write_shuffled(path, text.splitlines(keepends=True), size * 10**6)
            idle = _load(folder)
            time.sleep(3)  # a file that has only just changed is always hashed anew
            first, again = _load(folder, path), _load(folder, path)
        results.append({"megabytes": size, "built_in": idle, "first": first, "cached": again})
    header = ("Text", "Tokens", "First start", "Memory above idle", "Cached start, extra")
    rows = [
        (
            f"{size:,} MB",
            f"{first['tokens']:,}",
            f"{first['seconds']:.1f} s",
            f"{(first['peak_bytes'] - idle['peak_bytes']) / 1e6:.0f} MB",
            f"{again['seconds'] - idle['seconds']:+.2f} s",
        )
        for size, idle, first, again in (result.values() for result in results)
    ]
    print(f"\n{table(header, rows)}", flush=True)
    return results


def _write_shuffled(path: Path, lines: list[str], size: int) -> None:
    shuffler = random.Random(0)
    with path.open("wb") as file:
        while file.tell() < size:
            shuffler.shuffle(lines)
            file.write("".join(lines).encode())


def _load(cache: str, *paths: Path) -> dict:
    start, peak = time.perf_counter(), 0
    child = psutil.Popen(
        [sys.executable, "-c", LOAD, ROOT, *paths],
        env=environ | {"GPTSPEED_CACHE": cache},
        stdout=subprocess.PIPE,
    )
    while child.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, child.memory_info().rss)
        time.sleep(0.02)
    seconds, output = time.perf_counter() - start, child.communicate()[0]
    if not output:
        raise UserError("Tokenising failed: see the message above.")
    return {"seconds": seconds, "peak_bytes": peak, "tokens": int(output)}
