"""From what --data names to a list of files."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from typing import TypeVar

from ..support.errors import UserError
from .download import download
from .hub import data_set_files, hub_file
from .textfile import format_suffix
from .wording import printable, quoted, some_of

NAMED_TEXTS = {
    "middlemarch": "https://www.gutenberg.org/cache/epub/145/pg145.txt",
    "the-verdict": "https://raw.githubusercontent.com/rasbt/LLMs-from-scratch/main/"
    "ch02/01_main-chapter-code/the-verdict.txt",
    "tinyshakespeare": "https://raw.githubusercontent.com/karpathy/char-rnn/master/"
    "data/tinyshakespeare/input.txt",
}
PROSE = (".txt", ".text", ".md", ".rst")
RECORDS = (".jsonl", ".ndjson", ".parquet", ".arrow", ".feather")
MAYBE_RECORDS = (".json", ".csv", ".tsv")  # these also hold settings and figures
TOKENS = (".bin", ".npy")
ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|citation)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE
)
TRAINING_SPLIT = re.compile(r"(?<![a-z])train(?![a-z])", re.IGNORECASE)
HELD_OUT_SPLIT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test)(?![a-z])", re.IGNORECASE)

AnyPath = TypeVar("AnyPath", bound=PurePath)


@dataclass(frozen=True)
class Source:
    path: Path
    label: str  # as the user knows it, and safe to print
    may_be_empty: bool = False  # true inside a folder
    may_lack_text: bool = False  # a table that merely lies beside the data
    remote_bytes: int = 0
    fetch: Callable[[], Path | None] | None = None  # of a file that may never be needed

    def fetched(self) -> "Source":
        if self.fetch is None:
            return self
        if path := self.fetch():
            return replace(self, path=path, fetch=None)
        raise UserError(f"{self.label} is no longer on the Hub. Name a revision, as NAME@REVISION.")


def builtin_text() -> str:
    """The language reference that ships with Python."""
    from pydoc_data.topics import topics

    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    unwrapped = (" ".join(paragraph.split()) for paragraph in paragraphs)
    # Topics quote each other at length, which would leak training text into validation.
    return "\n".join(dict.fromkeys(text for text in unwrapped if text))


def find_sources(names: Sequence[str], flag: str = "--data") -> tuple[list[Source], list[str]]:
    """The files in the order given, each folder sorted by path; and notes for the report."""
    sources: list[Source] = []
    notes: list[str] = []
    for name in map(str, names):
        # Unlike Path's method, this leaves the name of an unknown user as it is.
        path, label = Path(os.path.expanduser(name)), printable(name)  # noqa: PTH111
        if name.lower().startswith(("http://", "https://")):
            sources.append(Source(download(name), label))
        elif name.startswith("hf://"):
            sources += _hub_sources(name, notes)
        elif name and path.is_dir():
            sources += _folder_sources(path, notes)
        elif path.is_file():
            sources.append(Source(path, label))
        elif name in NAMED_TEXTS:
            sources.append(Source(download(NAMED_TEXTS[name]), name))
        elif name and path.exists():
            raise UserError(f"{label} is a pipe or a device. Save the text to a file first.")
        else:
            raise UserError(
                f"{flag} {quoted(name)}: no such file or folder. Give a path, an http(s) URL, "
                f"hf://datasets/OWNER/NAME, or one of {', '.join(NAMED_TEXTS)}."
            )
    return sources, notes


def visible_files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        name = printable(error.filename)
        raise UserError(f"Cannot read {name}: {error.strerror}. Check its permissions.")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(Path(parent).resolve())  # a link may lead back up
        visible = (name for name in sorted(folders) if not name.startswith("."))
        folders[:] = [name for name in visible if Path(parent, name).resolve() not in seen]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files, key=lambda file: file.relative_to(folder).parts)


def _folder_sources(folder: Path, notes: list[str]) -> list[Source]:
    files = visible_files(folder)
    pipes = {file for file in files if file.exists() and not file.is_file()}  # reading would hang
    if pipes:
        notes.append(f"skipped what is a pipe or a device: {some_of(sorted(pipes))}")
    inside = [file.relative_to(folder) for file in files if file not in pipes]
    chosen = _choose(inside, printable(folder), notes)
    doubtful = {file for file in chosen if format_suffix(file.name) in MAYBE_RECORDS}
    optional = doubtful if len(doubtful) < len(chosen) else set()
    return [Source(folder / f, printable(folder / f), True, f in optional) for f in chosen]


def _hub_sources(address: str, notes: list[str]) -> list[Source]:
    repo, revision, sizes = data_set_files(address)
    files = sorted(map(Path, sizes), key=lambda file: file.parts)
    if len(files) > 1:
        files = _choose(files, printable(address), notes)
    fetch = partial(hub_file, repo, remedy="Try again.", repo_type="dataset", revision=revision)
    return [
        Source(
            Path(name),
            printable(f"hf://datasets/{repo}/{name}"),
            may_be_empty=True,
            remote_bytes=sizes[name],
            fetch=partial(fetch, name),
        )
        for name in (file.as_posix() for file in files)
    ]


def _choose(files: list[AnyPath], place: str, notes: list[str]) -> list[AnyPath]:
    """Which files of a folder or a data set are the data."""

    def without(unwanted: list[AnyPath], reason: str) -> list[AnyPath]:
        if unwanted:
            notes.append(
                f"skipped {len(unwanted):,} file(s) in {place} {reason}, such as "
                f"{printable(unwanted[0])}; name a file itself to include it"
            )
        gone = set(unwanted)
        return [file for file in files if file not in gone]

    suffix = {file: format_suffix(file.name) for file in files}
    known = (*PROSE, *RECORDS, *MAYBE_RECORDS, *TOKENS)
    files = without([file for file in files if suffix[file] not in known], "by their ending")
    if not files:
        raise UserError(
            f"{place} has no file ending in {', '.join(known)} (compressed or not). "
            "To use other files, name them: --data FILE FILE ..."
        )
    about = [file for file in files if ABOUT_THE_DATA.fullmatch(file.name)]
    if any(suffix[file] not in PROSE for file in set(files) - set(about)):
        files = without(about, "that describe the data")
    if any(suffix[file] in (*PROSE, *RECORDS) for file in files):  # or it would be read twice
        files = without([f for f in files if suffix[f] in TOKENS], "that may be tokens of its text")
    splits = [file for file in files if suffix[file] not in PROSE]
    training = {file for file in splits if TRAINING_SPLIT.search(str(file))}
    if training:
        held_out = [f for f in splits if f not in training and HELD_OUT_SPLIT.search(str(f))]
        files = without(held_out, "that are held out from training (see --val-data)")
    return files
