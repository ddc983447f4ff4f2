"""Release 0.1's choice and reading of files, which its runs need in order to resume."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from ...text import corpus
from ...text.corpus import NAMED_TEXTS as NAMED_TEXTS
from ...text.corpus import Source as Source
from ...text.corpus import builtin_text as builtin_text
from ...text.folders import visible_files
from ...text.tokenizer import END_OF_TEXT
from ...text.wording import printable
from ..errors import UserError
from .textfile import json_texts, looks_like_json_lines, read_blocks, without_gutenberg

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson")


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
        has_text = False
        for document in _documents(source, encoding, progress, dropped):
            for index, block in enumerate(filter(None, document)):
                yield separator + block if index == 0 else block
                separator = END_OF_TEXT
                has_text = has_text or not block.isspace()
        if not has_text and not source.may_be_empty:
            raise UserError(f"{source.label} is empty: it holds no text. Give --data another file.")


def _documents(
    source: Source,
    encoding: str | None,
    progress: Callable[[int], object],
    dropped: Callable[[int], object],
) -> Iterator[Iterable[str]]:
    blocks = read_blocks(source.path, source.label, encoding, progress)
    head = next(blocks, "")
    if looks_like_json_lines(source.path.name, head):
        for text in json_texts(chain([head], blocks), source.label):
            yield without_gutenberg([text], dropped)
    else:
        yield without_gutenberg(chain([head], blocks), dropped)
