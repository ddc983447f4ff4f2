"""How release 0.1 chose, read and cached its files. Its runs need the same tokens to resume."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from ..support.errors import UserError
from ..support.storage import cache_folder
from . import corpus
from .corpus import Source
from .folders import visible_files
from .readers.json_records import json_records, starts_with_record
from .readers.textfile import read_blocks, without_gutenberg
from .request import DataRequest
from .token_cache import Corpus, cached_record, content_hash, tokenising_bar, write_tokens
from .tokenizer import END_OF_TEXT, Tokenizer
from .wording import printable, some_of

FORMAT_VERSION = 1  # of the token cache
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson")


def first_release_corpus(request: DataRequest, tokenizer: Tokenizer) -> Corpus:
    sources, notes = find_sources(request.data)
    label = some_of(request.data, 3 if len(request.data) <= 3 else 1)
    hashes = {source: content_hash(source.path, source.label) for source in sources}
    contents = [(hashes[source], source.path.suffixes[-2:]) for source in sources]
    key = hashlib.sha256(repr((tokenizer.fingerprint, request.encoding, contents)).encode())
    path = cache_folder(f"tokens-v{FORMAT_VERSION}") / f"{key.hexdigest()[:32]}.bin"

    def tokenise() -> dict:
        dropped: list[int] = []
        with tokenising_bar(sum(source.path.stat().st_size for source in sources)) as bar:
            text = read_corpus(sources, request.encoding, bar.update, dropped.append)
            record = write_tokens(path, text, tokenizer, hashes, enough=2**62)
        return record | {"format_version": FORMAT_VERSION, "dropped": sum(dropped)}

    record, reused = cached_record(path, tokenise)
    if reused:
        notes.append("tokens reused from the cache")
    if not record["tokens"]:
        raise UserError(f"{label} is empty: it holds no text. Give --data something else.")
    if record["dropped"]:
        notes.append(
            f"dropped Project Gutenberg's header and licence ({record['dropped']:,} characters)"
        )
    tokens = np.memmap(path, tokenizer.dtype, mode="r")[: request.max_tokens]
    return Corpus(tokens, record["sha256"], label, notes)


def find_sources(names: Sequence[str]) -> tuple[list[Source], list[str]]:
    """The files in the order given, each folder sorted by path; and notes for the report."""
    sources, notes = [], []
    for name in names:
        folder = Path(os.path.expanduser(name))  # noqa: PTH111
        if not (name and folder.is_dir()):
            sources += [source.fetched() for source in corpus.find_sources([name])[0]]
            continue
        files = visible_files(folder)
        found = [Source(file, printable(file), True) for file in files if _is_text(file)]
        if not found:
            raise UserError(
                f"The folder {printable(folder)} has no file ending in {', '.join(TEXT_SUFFIXES)} "
                "(or those with .gz). To use other files, name them: --data FILE FILE ..."
            )
        if skipped := [file for file in files if not _is_text(file)]:
            notes.append(
                f"skipped {len(skipped)} file(s) in {printable(name)} by their ending, "
                f"such as {printable(skipped[0].name)}; name a file itself to include it"
            )
        sources += found
    return sources, notes


def _is_text(file: Path) -> bool:
    name = file.name.lower()
    is_named_so = name.removesuffix(".gz").endswith(TEXT_SUFFIXES) or name.endswith(".json.gz")
    return is_named_so and not file.is_fifo()


def read_corpus(
    sources: Sequence[Source],
    encoding: str | None,
    progress: Callable[[int], object],
    dropped: Callable[[int], object],
) -> Iterator[str]:
    """`progress` is told the bytes read, `dropped` the characters of licence text left out."""
    separator = ""
    for source in sources:
        blocks = read_blocks(source.path, source.label, encoding, progress)
        head, has_text = next(blocks, ""), False
        documents: Iterable[Iterable[str]] = [chain([head], blocks)]
        if looks_like_json_lines(source.path.name, head):
            documents = ([text] for text in json_texts(chain([head], blocks), source.label))
        for document in documents:
            for index, block in enumerate(filter(None, without_gutenberg(document, dropped))):
                yield separator + block if index == 0 else block
                separator = END_OF_TEXT
                has_text = has_text or not block.isspace()
        if not has_text and not source.may_be_empty:
            raise UserError(f"{source.label} is empty: it holds no text. Give --data another file.")


def looks_like_json_lines(name: str, head: str) -> bool:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    return suffix in (".jsonl", ".ndjson", ".json") or starts_with_record(head)


def json_texts(blocks: Iterable[str], label: str) -> Iterator[str]:
    """The "text" field of each record."""
    for number, record in enumerate(json_records(filter(None, blocks), label), start=1):
        if not isinstance(record, dict) or not isinstance(record.get("text"), str):
            raise UserError(
                f'{label}, record {number}, has no "text" field that holds a string. '
                'JSON Lines needs one object on each line, like {"text": "..."}.'
            )
        yield record["text"].replace("\r\n", "\n").replace("\r", "\n")
