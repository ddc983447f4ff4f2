"""Tokenise each file once, on all cores, into a file that later runs map into memory."""

import hashlib
import json
import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from ..support.errors import UserError
from ..support.storage import (
    atomic_write,
    cache_folder,
    cache_lock,
    cache_root,
    checksum,
    write_text,
)
from .corpus import Source
from .documents import Block, Progress, Tally, read_text
from .folders import MAYBE_RECORDS
from .readers.textfile import format_suffix, unpacked
from .request import DataRequest
from .tokenizer import END_OF_TEXT, Tokenizer
from .tokens import Shard, checked_ids

PIECE_CHARS = 200_000  # twice this stays below the run of spaces at which tiktoken panics
CONTEXT_CHARS = 256
CUTS_TO_TRY = 20
LARGE_FILE_BYTES = 2**25
FIRST_FORMAT = {"dtype": "<u2", "whole": True, "tally": {"has_text": True}}  # what it left unsaid
# GPT-2's tokenizer never merges across these places: after a word, and before <|endoftext|>.
SAFE_CUT = re.compile(r"(?<=\S)[ \t\n]|(?<=[^\W_])[,.。，]|<\|endoftext\|>")


def cached_tokens(
    sources: list[Source], request: DataRequest, tokenizer: Tokenizer, enough: int, read: Progress
) -> Shard:
    """All of one file's tokens, or at least `enough`. Only release 0.1 joined several files."""
    path, source = _entry(sources, request, tokenizer), sources[0]
    if found := _stored(path, source, enough):
        return found
    with cache_lock(path):
        if found := _stored(path, source, enough):  # another process has just built it
            return found
        tally, digest, count = Tally(has_text=request.reader == 1), hashlib.sha256(), 0
        if request.reader == 1:
            blocks: Iterator[Block] = read_corpus(sources, request.encoding, read, tally.drop)
        else:
            blocks = read_text(source, request, tally, read)
        # Syncing many small files is slow, and the checksum shows what a power cut has lost.
        with atomic_write(path, sync=False) as file:
            for tokens in _tokens_of(blocks, tokenizer, source.label):
                file.write(tokens.data)
                digest.update(tokens.data)
                if (count := count + len(tokens)) > enough:
                    break
            if _entry(sources, request, tokenizer) != path:
                raise UserError(f"{source.label} changed while it was read. Start again.")
        shard = Shard(path, source.label, count, tokenizer.dtype.str, 0, digest.hexdigest(), tally)
        record = {"format_version": min(request.reader, 2), "tokens": count, "dtype": shard.dtype}
        record |= {"sha256": shard.checksum, "whole": count <= enough, "tally": asdict(tally)}
        record |= {"dropped": tally.dropped} if request.reader == 1 else {}
        with atomic_write(path.with_suffix(".json"), sync=False) as file:
            file.write(json.dumps(record).encode())
    return shard


def _entry(sources: list[Source], request: DataRequest, tokenizer: Tokenizer) -> Path:
    """Its name is a hash of the text, the tokenizer and the way of reading."""
    if request.reader == 1:
        contents = [(content_hash(source), source.path.suffixes[-2:]) for source in sources]
        key = repr((tokenizer.fingerprint, request.encoding, contents))
    else:
        suffix = format_suffix(sources[0].path.name)
        reading: tuple = (suffix, request.encoding, list(request.text_field))
        if request.reader > 2 and suffix in MAYBE_RECORDS:
            reading += (min(request.reader, 3 if suffix == ".json" else 4),)  # when it last changed
        key = ascii((tokenizer.fingerprint, reading, content_hash(sources[0])))
    return cache_folder(f"tokens-v{min(request.reader, 2)}") / f"{checksum(key)[:32]}.bin"


def _stored(path: Path, source: Source, enough: int) -> Shard | None:
    """None if the entry is missing, damaged or too short."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = FIRST_FORMAT | json.loads(path.with_suffix(".json").read_bytes())
        count, dtype, tally = record["tokens"], record["dtype"], Tally(**record["tally"])
        # What a folder may skip is refused when it is named, and reading it says why.
        may_skip = source.may_lack_text if tally.not_data else source.may_be_empty
        suffices = (record["whole"] or count > enough) and (tally.has_text or may_skip)
        has_its_size = path.stat().st_size == count * np.dtype(dtype).itemsize
        if suffices and has_its_size and content_hash(Source(path, str(path))) == record["sha256"]:
            return Shard(path, source.label, count, dtype, 0, record["sha256"], tally, reused=True)
    return None


def read_corpus(
    sources: Sequence[Source], encoding: str | None, progress: Progress, dropped: Progress
) -> Iterator[str]:
    """As release 0.1 joined the files."""
    before_the_first = END_OF_TEXT
    for source in sources:
        tally = Tally()
        for block in read_text(source, DataRequest(encoding=encoding, reader=1), tally, progress):
            yield str(block).removeprefix(before_the_first)
            before_the_first = ""
        dropped(tally.dropped)


def _tokens_of(blocks: Iterable[Block], tokenizer: Tokenizer, label: str) -> Iterator[np.ndarray]:
    end, last = tokenizer.end_of_text, None
    for is_text, group in groupby(blocks, lambda block: isinstance(block, str)):
        if is_text and tokenizer.ids_only:
            raise UserError(f"{label} is text, and {tokenizer.name} knows only ids. Give tokens.")
        if is_text:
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
    context = text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > 2 * PIECE_CHARS:
            end, next_context = _cut(text, start, tokenizer)
            yield context, text[start:end]
            start, context = end, next_context
        text = text[start:]
    yield context, text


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


def content_hash(source: Source) -> str:
    """A large file's hash is remembered for as long as the file system shows it untouched."""
    with unpacked(source.path, source.label) as (file, _):
        stat = source.path.stat()
        # A file changed just now could change again within one tick of its timestamp.
        is_settled = stat.st_size >= LARGE_FILE_BYTES and time.time() - stat.st_ctime >= 3
        stamp = (source.path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime, stat.st_ctime)
        memo = cache_root() / "hashes" / checksum(repr(stamp))
        if is_settled and memo.exists():
            return memo.read_text(encoding="ascii", errors="replace")
        digest = hashlib.sha256()
        while block := file.read(2**20):
            digest.update(block)
    if is_settled:
        with suppress(UserError), cache_lock(cache_folder("hashes") / memo.name):
            write_text(memo, digest.hexdigest())  # a read-only cache cannot remember
    return digest.hexdigest()
