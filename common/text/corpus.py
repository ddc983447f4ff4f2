"""From what --data names to a list of files."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from ..support.errors import UserError, one_line, quoted
from .download import download
from .folders import MAYBE_RECORDS, choose_files, visible_files, without_own_output
from .hub import data_set_files, hub_file
from .readers.textfile import format_suffix
from .request import DataRequest

NAMED_TEXTS = {
    "middlemarch": "https://www.gutenberg.org/cache/epub/145/pg145.txt",
    "the-verdict": "https://raw.githubusercontent.com/rasbt/LLMs-from-scratch/main/"
    "ch02/01_main-chapter-code/the-verdict.txt",
    "tinyshakespeare": "https://raw.githubusercontent.com/karpathy/char-rnn/master/"
    "data/tinyshakespeare/input.txt",
}


@dataclass(frozen=True)
class Source:
    path: Path
    label: str  # as the user knows it, and safe to print
    may_be_empty: bool = False  # true if it was found in a folder or by a pattern, and not named
    may_lack_text: bool = False  # a table that merely lies beside the data
    remote_bytes: int = 0
    fetch: Callable[[], Path | None] | None = None  # of a file that may never be needed

    @property
    def size(self) -> int:
        return self.remote_bytes or (self.path.stat().st_size if self.path.exists() else 0)

    def fetched(self) -> "Source":
        if path := self.fetch() if self.fetch else self.path:
            return replace(self, path=path, fetch=None)
        raise UserError(f"{self.label} is no longer on the Hub. Name a revision, as NAME@REVISION.")


def builtin_text() -> str:
    """The language reference that ships with Python."""
    from pydoc_data.topics import topics

    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    unwrapped = (" ".join(paragraph.split()) for paragraph in paragraphs)
    # Topics quote each other at length, which would leak training text into validation.
    return "\n".join(dict.fromkeys(text for text in unwrapped if text))


def split_sources(
    request: DataRequest, flag: str = "--data"
) -> tuple[list[Source], list[Source], list[str]]:
    """The files that train, those that validate, and notes for the report."""
    training, notes = find_sources(request.data, flag, request.reader)
    validation, val_notes = find_sources(request.val_data, "--val-data", request.reader)
    if validation and request.reader > 2:
        training = _without(training, validation) or training
        validation = _without(validation, training)
        if not validation:
            raise UserError("Every file of --val-data is also training data. Name other files.")
    return training, validation, notes + [f"validation: {note}" for note in val_notes]


def _without(sources: list[Source], others: list[Source]) -> list[Source]:
    """A file that was named stays. One that was only found gives way to the other side."""
    taken = {source.path.resolve() for source in others}
    return [s for s in sources if not s.may_be_empty or s.path.resolve() not in taken]


def find_sources(
    names: Sequence[str], flag: str = "--data", reader: int = DataRequest.reader
) -> tuple[list[Source], list[str]]:
    """The files in the order given, each folder sorted by path; and notes for the report."""
    sources: list[Source] = []
    notes: list[str] = []
    for_validation = flag == "--val-data" and reader > 2
    choose = partial(choose_files, notes=notes, reader=reader, for_validation=for_validation)
    for name in map(str, names):
        # Unlike Path's method, this leaves the name of an unknown user as it is.
        path, label = Path(os.path.expanduser(name)), one_line(name)  # noqa: PTH111
        if name.lower().startswith(("http://", "https://")):
            sources.append(Source(download(name), label))
        elif name.startswith("hf://"):
            sources += _hub_sources(name, choose)
        elif name and path.is_dir():
            files = visible_files(path, notes)
            files = without_own_output(files, path, notes) if reader > 2 else files
            chosen = [path / file for file in choose([f.relative_to(path) for f in files], label)]
            tables = {file for file in chosen if format_suffix(file.name) in MAYBE_RECORDS}
            optional = tables if len(tables) < len(chosen) else set()
            sources += [Source(file, one_line(file), True, file in optional) for file in chosen]
        elif path.is_file():
            sources.append(Source(path, label))
        elif name in NAMED_TEXTS:
            sources.append(Source(download(NAMED_TEXTS[name]), name))
        elif name and path.exists():
            raise UserError(f"{label} is a pipe or a device. Save the text to a file first.")
        elif name and (matches := _matches(path, notes)):
            found, more_notes = find_sources(matches, flag, reader)
            sources += [replace(source, may_be_empty=True) for source in found]
            notes += more_notes
        else:
            raise UserError(
                f"{flag} {quoted(name)}: no such file or folder. Give a path, a pattern such as "
                "'*.txt', an http(s) URL, hf://datasets/OWNER/NAME, or one of "
                f"{', '.join(NAMED_TEXTS)}."
            )
    return sources, notes


def _matches(pattern: Path, notes: list[str]) -> list[str]:
    """No shell expands a pattern on Windows, in a config file or in a call from Python."""
    found = sorted(set(map(Path, glob.glob(str(pattern), recursive=True))))  # noqa: PTH207
    if "**" in pattern.parts:  # it matches the files in a folder as well as the folder
        found = [path for path in found if not path.is_dir()]
    top = Path(*takewhile(lambda part: part == glob.escape(part), pattern.parts))
    return [str(path) for path in without_own_output(found, top, notes)]


def _hub_sources(address: str, choose: Callable) -> Iterator[Source]:
    repo, revision, sizes = data_set_files(address)
    files = sorted(map(Path, sizes), key=lambda file: file.parts)
    if len(files) > 1:
        files = choose(files, one_line(address))
    fetch = partial(hub_file, repo, remedy="Try again.", repo_type="dataset", revision=revision)
    for name in map(Path.as_posix, files):
        label = one_line(f"hf://datasets/{repo}/{name}")
        yield Source(Path(label), label, True, remote_bytes=sizes[name], fetch=partial(fetch, name))
