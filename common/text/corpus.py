"""From what --data names to one stream of text, with <|endoftext|> between the documents."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ..support.errors import UserError
from .download import download
from .textfile import json_texts, looks_like_json_lines, read_blocks, without_gutenberg
from .tokenizer import END_OF_TEXT

NAMED_TEXTS = {
    "middlemarch": "https://www.gutenberg.org/cache/epub/145/pg145.txt",
    "the-verdict": "https://raw.githubusercontent.com/rasbt/LLMs-from-scratch/main/"
    "ch02/01_main-chapter-code/the-verdict.txt",
    "tinyshakespeare": "https://raw.githubusercontent.com/karpathy/char-rnn/master/"
    "data/tinyshakespeare/input.txt",
}
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class Source:
    path: Path
    label: str  # as the user knows it
    may_be_empty: bool = False  # true inside a folder


def builtin_text() -> str:
    """The language reference that ships with Python."""
    from pydoc_data.topics import topics

    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    unwrapped = (" ".join(paragraph.split()) for paragraph in paragraphs)
    # Topics quote each other at length, which would leak training text into validation.
    return "\n".join(dict.fromkeys(text for text in unwrapped if text))


def find_sources(names: Sequence[str]) -> tuple[list[Source], list[str]]:
    """The files in the order given, each folder sorted by path; and notes for the report."""
    sources, notes = [], []
    for name in names:
        path = Path(name).expanduser()
        if name.lower().startswith(("http://", "https://")):
            sources.append(Source(download(name), name))
        elif name and path.is_dir():
            found, skipped = _files_in(path)
            sources += [Source(file, str(file), may_be_empty=True) for file in found]
            if skipped:
                notes.append(
                    f"skipped {len(skipped)} file(s) in {name} by their ending, "
                    f"such as {skipped[0].name}; name a file itself to include it"
                )
        elif path.is_file():
            sources.append(Source(path, name))
        elif name in NAMED_TEXTS:
            sources.append(Source(download(NAMED_TEXTS[name]), name))
        elif name and path.exists():
            raise UserError(f"{name} is a pipe or a device. Save the text to a file first.")
        else:
            raise UserError(
                f"--data {name}: no such file or folder. "
                f"Give a path, an http(s) URL, or one of {', '.join(NAMED_TEXTS)}."
            )
    return sources, notes


def _files_in(folder: Path) -> tuple[list[Path], list[Path]]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(Path(parent).resolve())  # a link may lead back up
        visible = (name for name in sorted(folders) if not name.startswith("."))
        folders[:] = [name for name in visible if Path(parent, name).resolve() not in seen]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    files.sort(key=lambda file: file.relative_to(folder).parts)
    found: list[Path] = []
    skipped: list[Path] = []
    for file in files:
        is_text = file.name.lower().removesuffix(".gz").endswith(TEXT_SUFFIXES)
        (found if is_text or file.name.lower().endswith(".json.gz") else skipped).append(file)
    if not found:
        raise UserError(
            f"The folder {folder} has no file ending in {', '.join(TEXT_SUFFIXES)} (or those with "
            ".gz). To use other files, name them: --data FILE FILE ..."
        )
    return found, skipped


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
