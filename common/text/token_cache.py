"""Tokenise each file once, on all cores, into a file that later runs map into memory."""

import hashlib
import json
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..support.errors import UserError
from ..support.storage import atomic_write, cache_folder, cache_lock, cache_root, write_text
from .corpus import Source
from .documents import Block, Tally, read_text
from .folders import MAYBE_RECORDS
from .readers.compression import unpacked
from .readers.textfile import format_suffix
from .request import DataRequest
from .tokenizer import END_OF_TEXT, Tokenizer
from .tokens import Shard, Tokens, checked_ids

FORMAT_VERSION = 2
PIECE_CHARS = 200_000  # twice this stays below the run of spaces at which tiktoken panics
CONTEXT_CHARS = 256
CUTS_TO_TRY = 20
LARGE_FILE_BYTES = 2**25
# GPT-2's tokenizer never merges across these places: after a word, and before <|endoftext|>.
SAFE_CUT = re.compile(r"(?<=\S)[ \t\n]|(?<=[^\W_])[,.。，]|<\|endoftext\|>")


@dataclass(frozen=True)
class Corpus:
    tokens: Tokens  # uint16, or uint32 for a vocabulary of over 65,536
    fingerprint: str  # of the tokens, so a file saved another way is still the same data
    label: str
    notes: list[str]
    files: dict[str, str] = field(default_factory=dict)  # each file's label, by its checksums
    has_fields: bool = False  # some of it came from a field of a record


@dataclass(frozen=True)
class Entry:
    key: str
    shard: Shard
    sha256: str
    tally: Tally
    reused: bool


def cached_tokens(
    source: Source,
    request: DataRequest,
    tokenizer: Tokenizer,
    enough: int,
    progress: Callable[[int], object],
) -> Entry:
    """The file's tokens: all of them, or at least `enough`."""
    content = content_hash(source.path, source.label)
    suffix = format_suffix(source.path.name)
    reading: tuple = (suffix, request.encoding, list(request.text_field))
    if request.reader > 2 and suffix in MAYBE_RECORDS:  # other files read as they always have
        reading += (3 if suffix == ".json" else min(request.reader, 4),)  # 4 changed only CSV
    key = hashlib.sha256(ascii((tokenizer.fingerprint, reading, content)).encode()).hexdigest()
    path = cache_folder(f"tokens-v{FORMAT_VERSION}") / f"{key[:32]}.bin"

    def tokenise() -> dict:
        tally = Tally()
        text = read_text(source, request, tally, progress)
        record = write_tokens(path, text, tokenizer, {source: content}, enough)
        return record | {"format_version": FORMAT_VERSION, "tally": asdict(tally)}

    def serves(record: dict) -> bool:
        tally = Tally(**record["tally"])
        # What a folder may skip is refused when it is named, and reading it says why.
        is_skipped = tally.not_data and not source.may_lack_text
        is_empty = not tally.has_text and not source.may_be_empty
        return (record["whole"] or record["tokens"] > enough) and not is_skipped and not is_empty

    record, reused = cached_record(path, tokenise, serves)
    if reused:
        progress(source.path.stat().st_size)
    shard = Shard(path, source.label, record["tokens"], dtype=record["dtype"])
    return Entry(path.stem, shard, record["sha256"], Tally(**record["tally"]), reused)


def cached_record(
    path: Path, tokenise: Callable[[], dict], serves: Callable[[dict], bool] = bool
) -> tuple[dict, bool]:
    """What the cache says about a file of tokens, and whether the file was there already."""
    if record := _sound_record(path, serves):
        return record, True
    with cache_lock(path):
        if record := _sound_record(path, serves):  # another process has just built it
            return record, True
        record = tokenise()
        with atomic_write(path.with_suffix(".json"), sync=False) as file:
            file.write(json.dumps(record).encode())
    return record, False


def _sound_record(path: Path, serves: Callable[[dict], bool]) -> dict | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # missing or damaged: build it again
        record = json.loads(path.with_suffix(".json").read_bytes())
        width = np.dtype(record.setdefault("dtype", "<u2")).itemsize
        has_size = path.stat().st_size == width * record["tokens"]
        if has_size and serves(record) and content_hash(path, str(path)) == record["sha256"]:
            return record
    return None


def tokenising_bar(size: int) -> tqdm:
    return tqdm(desc="Tokenising", total=size, unit="B", unit_scale=True, delay=1, disable=None)


def write_tokens(
    path: Path,
    text: Iterable[Block],
    tokenizer: Tokenizer,
    contents: dict[Source, str],
    enough: int,
) -> dict:
    """`contents` has the hash that each source had before it was read."""
    digest, count = hashlib.sha256(), 0
    # Syncing each of many small files is slow, and the checksum shows what a power cut has lost.
    with atomic_write(path, sync=False) as file:
        for tokens in _tokens_of(text, tokenizer, next(iter(contents)).label):
            file.write(tokens.data)
            digest.update(tokens.data)
            if (count := count + len(tokens)) > enough:
                break
        for source, content in contents.items():
            if content_hash(source.path, source.label) != content:
                raise UserError(
                    f"{source.label} changed while it was read. Start again once it is written."
                )
    record = {"tokens": count, "sha256": digest.hexdigest(), "whole": count <= enough}
    return record | {"dtype": tokenizer.dtype.str}


def _tokens_of(blocks: Iterable[Block], tokenizer: Tokenizer, label: str) -> Iterator[np.ndarray]:
    end, last = tokenizer.end_of_text, None
    for is_text, group in groupby(blocks, lambda block: isinstance(block, str)):
        if is_text:
            if tokenizer.ids_only:
                raise UserError(
                    f"{label} is text, and the tokenizer {tokenizer.name} knows only ids. "
                    "Give files of tokens."
                )
            yield from encode_stream(map(str, group), tokenizer)
            continue
        for row in group:  # a row may bring its own end-of-text token
            is_parted = last is not None and end in (last, row[0])
            ids = np.array(row if is_parted else [end, *row])
            yield checked_ids(ids, tokenizer.vocab_size, label)
            last = row[-1]


def encode_stream(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Both tokenising libraries release the interpreter lock, so threads use every core."""

    def encode(context: str, piece: str) -> np.ndarray:
        # Some tokenizers treat the start of a text specially, and a piece is not the start.
        return tokenizer.encode(context + piece)[len(tokenizer.encode(context)) :]

    workers = min(os.cpu_count() or 1, 64)
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[np.ndarray]] = deque()
        for context, piece in _pieces(blocks, tokenizer):
            pending.append(pool.submit(encode, context, piece))
            if len(pending) > 2 * workers:  # reading must not run ahead and fill the memory
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _pieces(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    """Each piece, after a little of the text that comes before it."""
    waiting: list[str] = []
    size, context = 0, ""
    for block in blocks:
        waiting.append(block)
        size += len(block)
        if size > 2 * PIECE_CHARS:
            text, start = "".join(waiting), 0
            while len(text) - start > 2 * PIECE_CHARS:
                end, next_context = _cut(text, start, tokenizer)
                yield context, text[start:end]
                start, context = end, next_context
            waiting, size = [text[start:]], len(text) - start
    yield context, "".join(waiting)


def _cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, str]:
    """A place that changes no token, if there is one, and the text that leads up to it."""

    def outside_added_tokens(end: int) -> int:  # one may hold a space or a full stop
        for name in (*tokenizer.added, END_OF_TEXT):
            found = text.find(name, max(end - len(name), start) + 1, end + len(name) - 1)
            end = end if found < 0 else found
        return end

    places = SAFE_CUT.finditer(text, start + PIECE_CHARS, start + 2 * PIECE_CHARS)
    for place in islice(places, CUTS_TO_TRY):
        end = outside_added_tokens(place.start())
        before = text[max(end - CONTEXT_CHARS, start) : end]
        alone = tokenizer.encode(before)
        joined = tokenizer.encode(before + text[end : end + CONTEXT_CHARS])
        if np.array_equal(alone, joined[: len(alone)]):
            return end, before
    return outside_added_tokens(start + 2 * PIECE_CHARS), ""


def content_hash(path: Path, label: str) -> str:
    """A large file's hash is remembered for as long as the file system shows it untouched."""
    with unpacked(path, label) as (file, _):
        stat = path.stat()
        # A file changed just now could change again within one tick of its timestamp.
        is_settled = stat.st_size >= LARGE_FILE_BYTES and time.time() - stat.st_ctime >= 3
        stamp = (path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime, stat.st_ctime)
        memo = cache_root() / "hashes" / hashlib.sha256(repr(stamp).encode()).hexdigest()
        if is_settled and memo.exists():
            return memo.read_text(encoding="ascii", errors="replace")
        digest = hashlib.sha256()
        while block := file.read(2**20):
            digest.update(block)
    if is_settled:
        with suppress(UserError), cache_lock(cache_folder("hashes") / memo.name):
            write_text(memo, digest.hexdigest())  # a read-only cache cannot remember
    return digest.hexdigest()
