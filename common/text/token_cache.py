"""Tokenise a corpus of any size once, on all cores, into a file that later runs map into memory."""

import hashlib
import json
import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from ..support.errors import UserError
from ..support.storage import atomic_write, cache_folder, write_text
from .corpus import Source, builtin_text, find_sources, read_corpus
from .tokenizer import Tokenizer

FORMAT_VERSION = 1
PIECE_CHARS = 200_000  # twice this stays below the run of spaces at which tiktoken panics
LARGE_FILE_BYTES = 2**25
# GPT-2's tokenizer never merges across these places: after a word, and before <|endoftext|>.
SAFE_CUT = re.compile(r"(?<=\S)[ \t\n]|(?<=[^\W_])[,.。，]|<\|endoftext\|>")


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray  # uint16
    fingerprint: str  # of the tokens, so a file saved another way is still the same data
    label: str
    notes: list[str]


def load_corpus(names: Sequence[str], encoding: str | None, tokenizer: Tokenizer) -> Corpus:
    if not names:
        tokens = tokenizer.encode(builtin_text())
        fingerprint = hashlib.sha256(tokens.tobytes()).hexdigest()
        return Corpus(tokens, fingerprint, "Python's language reference (built in)", [])
    sources, notes = find_sources(names)
    label = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"
    contents = [(_content_hash(source), source.path.suffixes[-2:]) for source in sources]
    key = hashlib.sha256(repr((tokenizer.fingerprint, encoding, contents)).encode()).hexdigest()
    path = cache_folder(f"tokens-v{FORMAT_VERSION}") / f"{key[:32]}.bin"
    with FileLock(path.with_suffix(".lock")):  # one process builds, and the others wait for it
        record = _read_record(path)
        if record:
            notes.append("tokens reused from the cache")
        else:
            record = _build(path, sources, encoding, tokenizer)
    if not record["tokens"]:
        raise UserError(f"{label} is empty: it holds no text. Give --data something else.")
    if record["dropped"]:
        notes.append(
            f"dropped Project Gutenberg's header and licence ({record['dropped']:,} characters)"
        )
    return Corpus(np.memmap(path, "<u2", mode="r"), record["sha256"], label, notes)


def encode_stream(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """tiktoken releases the interpreter lock, so threads use every core."""
    workers = min(os.cpu_count() or 1, 64)
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[np.ndarray]] = deque()
        for piece in _pieces(blocks):
            pending.append(pool.submit(tokenizer.encode, piece))
            if len(pending) > 2 * workers:  # reading must not run ahead and fill the memory
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _pieces(blocks: Iterable[str]) -> Iterator[str]:
    """Cuts that change no token, wherever PIECE_CHARS characters in a row offer one."""
    waiting: list[str] = []
    size = 0
    for block in blocks:
        waiting.append(block)
        size += len(block)
        if size > 2 * PIECE_CHARS:
            text, start = "".join(waiting), 0
            while len(text) - start > 2 * PIECE_CHARS:
                safe = SAFE_CUT.search(text, start + PIECE_CHARS, start + 2 * PIECE_CHARS)
                end = safe.start() if safe else start + 2 * PIECE_CHARS
                yield text[start:end]
                start = end
            waiting, size = [text[start:]], len(text) - start
    yield "".join(waiting)


def _build(path: Path, sources: list[Source], encoding: str | None, tokenizer: Tokenizer) -> dict:
    size = sum(source.path.stat().st_size for source in sources)
    digest, count = hashlib.sha256(), 0
    dropped: list[int] = []
    bar = tqdm(desc="Tokenising", total=size, unit="B", unit_scale=True, delay=1, disable=None)
    with bar, atomic_write(path) as file:
        text = read_corpus(sources, encoding, bar.update, dropped.append)
        for tokens in encode_stream(text, tokenizer):
            file.write(tokens.data)
            digest.update(tokens.data)
            count += len(tokens)
    record = {
        "format_version": FORMAT_VERSION,
        "tokens": count,
        "sha256": digest.hexdigest(),
        "dropped": sum(dropped),
    }
    write_text(path.with_suffix(".json"), json.dumps(record))
    return record


def _read_record(path: Path) -> dict | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # missing or damaged: build it again
        record = json.loads(path.with_suffix(".json").read_bytes())
        if path.stat().st_size == 2 * record["tokens"]:
            return record
    return None


def _content_hash(source: Source) -> str:
    """A large file's hash is remembered for as long as the file system shows it untouched."""
    try:
        stat = source.path.stat()
        # A file changed just now could change again within one tick of its timestamp.
        if stat.st_size < LARGE_FILE_BYTES or time.time() - stat.st_ctime < 3:
            return _hash_file(source.path)
        stamp = (source.path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime, stat.st_ctime)
        memo = cache_folder("hashes") / hashlib.sha256(repr(stamp).encode()).hexdigest()
        with FileLock(memo.with_suffix(".lock")):
            if not memo.exists():
                write_text(memo, _hash_file(source.path))
            return memo.read_text(encoding="ascii")
    except OSError as error:
        raise UserError(
            f"Cannot read {source.label}: {error.strerror}. Check the file and its permissions."
        ) from None


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
