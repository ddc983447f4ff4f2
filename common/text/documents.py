"""One file of any format as a stream of text, with <|endoftext|> before each document."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeAlias

from ..support.errors import UserError
from .corpus import Source
from .readers import fields
from .readers.arrow_records import arrow_records, is_arrow
from .readers.csv_records import csv_records
from .readers.json_records import json_records, json_table, looks_like_json_lines
from .readers.textfile import format_suffix, lines_of, read_blocks
from .request import DataRequest
from .tokenizer import END_OF_TEXT

Block: TypeAlias = str | list[int]  # some text, or a whole document that is token ids already
Progress: TypeAlias = Callable[[int], object]  # it is told the bytes that were read

HEAD_CHARS = 2**22  # long records must not pile up while the field is chosen
GUTENBERG_MARKER = re.compile(
    r"^\ufeff?\*\*\* ?(START|END) OF (?:THE|THIS) PROJECT GUTENBERG[^*]{0,300}\*\*\* *\n?",
    re.MULTILINE | re.IGNORECASE,
)


@dataclass
class Tally:
    """What reading took and left, for the report."""

    fields: list[str] = field(default_factory=list)
    passed_over: int = 0  # records with no text
    dropped: int = 0  # characters of Project Gutenberg's licence
    has_text: bool = False
    not_data: bool = False

    def drop(self, characters: int) -> None:
        self.dropped += characters


def read_records(
    source: Source, request: DataRequest, progress: Progress = int, columns: Sequence[str] = ()
) -> Iterator[Any] | None:
    """None for a file of plain text. Of Parquet and Arrow, only the `columns` need be read."""
    path, label, suffix = source.path, source.label, format_suffix(source.path.name)
    if is_arrow(path, label):
        return arrow_records(path, label, columns, progress)
    blocks = read_blocks(path, label, request.encoding, progress)
    if suffix in (".csv", ".tsv") and request.reader > 1:
        return csv_records(blocks, label, suffix, request.text_field, request.reader)
    if suffix == ".json" and request.reader > 2:
        return json_table(blocks, label, request.text_field)
    if looks_like_json_lines(path.name, next(read_blocks(path, label, request.encoding), "")):
        return json_records(blocks, label, refuse_table=request.reader > 2)
    return None


def read_lines(source: Source, request: DataRequest) -> Iterator[str] | None:
    """The lines of a file of plain text, or None if it holds records."""
    if format_suffix(source.path.name) != ".txt" and read_records(source, request):
        return None
    blocks = read_blocks(source.path, source.label, request.encoding)
    return (line.removesuffix("\n") for line in lines_of(blocks, source.label))


def read_text(
    source: Source, request: DataRequest, tally: Tally, progress: Progress = int
) -> Iterator[Block]:
    try:
        for document in _documents(source, request, tally, progress):
            for index, block in enumerate(filter(None, document)):
                tally.has_text = tally.has_text or not str(block).isspace()
                yield END_OF_TEXT + block if index == 0 and isinstance(block, str) else block
    except fields.NoTextField:
        if not source.may_lack_text:
            raise
        tally.not_data = True
    if tally.has_text or source.may_be_empty:
        return
    if names := ", ".join(map(repr, tally.fields)):
        raise UserError(f"{source.label} has no text in the field {names}. Change --text-field.")
    raise UserError(f"{source.label} is empty: it holds no text. Give another file.")


def _documents(
    source: Source, request: DataRequest, tally: Tally, progress: Progress
) -> Iterator[Iterable[Block]]:
    first = read_records(source, request, columns=request.text_field or ["text"])
    if first is None:
        blocks = read_blocks(source.path, source.label, request.encoding, progress)
        yield without_gutenberg(blocks, tally.drop)
        return
    if sample := [record for record in _head(first) if isinstance(record, dict)]:
        tally.fields = fields.choose_fields(sample, request.text_field, source.label)
    for record in read_records(source, request, progress, tally.fields) or ():
        text = _text_of(record, tally.fields or ["text"])
        if len(text) > fields.MAX_RECORD_CHARS:
            raise fields.too_long(source.label)
        if text and (not text.isspace() or request.reader == 1):
            yield without_gutenberg([text], tally.drop) if "***" in text else [text]
        elif request.reader > 2 and (ids := fields.ids_in(record, tally.fields)):
            yield [ids]
        else:
            tally.passed_over += 1


def _head(records: Iterator[object]) -> Iterator[object]:
    size = 0
    for record in islice(records, fields.RECORDS_TO_JUDGE_BY):
        yield record
        if (size := size + len(str(record))) > HEAD_CHARS:
            return


def _text_of(record: object, names: list[str]) -> str:
    if isinstance(record, dict):
        text = "\n".join([fields.as_text(fields.value_of(record, name)) for name in names])
    else:
        text = fields.as_text(record) if isinstance(record, str | list) else ""
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def without_gutenberg(blocks: Iterable[str], dropped: Callable[[int], object]) -> Iterator[str]:
    """Keep what lies between Project Gutenberg's START and END lines, if there are any."""
    keeping, at_top = True, True
    for text in _whole_markers(blocks):
        position = 0
        for marker in GUTENBERG_MARKER.finditer(text) if "***" in text else ():
            starts = marker[1].upper() == "START"
            is_header = at_top and starts and marker.start() < 20_000
            if keeping and not is_header:
                yield text[position : marker.start()]
                position = marker.start()
            dropped(marker.end() - position)
            keeping, at_top, position = starts, False, marker.end()
        if keeping:
            yield text[position:]
        else:
            dropped(len(text) - position)
        at_top = False


def _whole_markers(blocks: Iterable[str]) -> Iterator[str]:
    """Move the edges of the blocks so that none cuts through a marker."""
    rest = ""
    for block in blocks:
        if len(rest) > 2**17:
            near_end = len(rest) - 400
            edge = rest.find("\n***", near_end) + 1 or rest.rfind("\n", near_end) + 1 or len(rest)
            yield rest[:edge]
            rest = rest[edge:]
        rest += block
    yield rest
