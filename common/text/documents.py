"""One file of any format as a stream of text, with <|endoftext|> before each document."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import TypeAlias

from ..support.errors import UserError
from .corpus import Source
from .readers import fields
from .readers.arrow_records import arrow_records, is_table
from .readers.compression import unpacked
from .readers.csv_records import csv_records
from .readers.json_records import json_records, json_table, starts_with_record
from .readers.textfile import format_suffix, read_blocks, without_gutenberg
from .request import DataRequest
from .tokenizer import END_OF_TEXT

Block: TypeAlias = str | list[int]  # some text, or a whole document that is token ids already

HEAD_CHARS = 2**22  # long records must not pile up while the field is chosen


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


def read_text(
    source: Source, request: DataRequest, tally: Tally, progress: Callable[[int], object] = int
) -> Iterator[Block]:
    """`progress` is told the bytes read."""
    try:
        for document in _documents(source, request, tally, progress):
            for index, block in enumerate(filter(None, document)):
                if isinstance(block, list):
                    tally.has_text = True
                    yield block
                    continue
                yield END_OF_TEXT + block if index == 0 else block
                tally.has_text = tally.has_text or not block.isspace()
    except fields.NoTextField:
        if not source.may_lack_text:
            raise
        tally.not_data = True
    if not tally.has_text and not source.may_be_empty:
        if tally.fields:
            raise UserError(
                f"{source.label} has no text in the field {', '.join(map(repr, tally.fields))}. "
                "Name another in --text-field."
            )
        raise UserError(f"{source.label} is empty: it holds no text. Give another file.")


def read_records(source: Source, request: DataRequest, names: Sequence[str]) -> Iterator[object]:
    """The records of a table of any format. `names` help to find its header."""
    if _is_arrow(source):
        return arrow_records(source.path, source.label, None, int)
    blocks, records = _text_or_records(source, replace(request, text_field=names), int)
    if records is None and source.may_be_empty:  # it merely lies in the folder
        return iter(())
    if records is None:
        raise UserError(
            f"{source.label} holds {'plain text' if ''.join(islice(blocks, 1)) else 'nothing'}, "
            "not records. Give a .json, .jsonl, .csv, .tsv, .parquet or .arrow file, or train on "
            "plain text with --data."
        )
    return records


def read_lines(source: Source, request: DataRequest) -> Iterator[str] | None:
    """The lines of a file of plain text, or None if it holds records."""
    if _is_arrow(source):
        return None
    if format_suffix(source.path.name) != ".txt" and _text_or_records(source, request, int)[1]:
        return None

    def lines(rest: str = "") -> Iterator[str]:
        for block in read_blocks(source.path, source.label, request.encoding, int):
            *whole, rest = (rest + block).split("\n")
            yield from whole
            if len(rest) > fields.MAX_RECORD_CHARS:
                raise fields.too_long(source.label)
        yield rest

    return lines()


def _is_arrow(source: Source) -> bool:
    with unpacked(source.path, source.label) as (_, stream):
        magic = stream.read(8)
    # read_blocks names a Git LFS pointer.
    return magic != b"version " and is_table(magic, format_suffix(source.path.name))


def _text_or_records(
    source: Source, request: DataRequest, progress: Callable[[int], object]
) -> tuple[Iterator[str], Iterator[object] | None]:
    """The file's text in blocks, and the records that are read from those, if it has records."""
    label, suffix = source.label, format_suffix(source.path.name)
    blocks = read_blocks(source.path, label, request.encoding, progress)
    head = next(blocks, "")
    blocks = chain([head] if head else [], blocks)
    if suffix in (".csv", ".tsv"):
        return blocks, csv_records(blocks, label, suffix, request.text_field, request.reader)
    if suffix == ".json" and request.reader > 2:
        return blocks, json_table(blocks, label, request.text_field)
    if suffix in (".json", ".jsonl", ".ndjson") or starts_with_record(head):
        return blocks, json_records(blocks, label, refuse_table=request.reader > 2)
    return blocks, None


def _documents(
    source: Source, request: DataRequest, tally: Tally, progress: Callable[[int], object]
) -> Iterator[Iterable[Block]]:
    path, label = source.path, source.label
    records: Iterator[object] | None
    if _is_arrow(source):
        likely = list(request.text_field or ["text"])
        _choose_fields(arrow_records(path, label, likely, int), request, tally, label)
        records = arrow_records(path, label, tally.fields, progress)
    else:
        blocks, records = _text_or_records(source, request, progress)
        if records is None:
            yield without_gutenberg(blocks, tally.drop)
            return
        records = chain(_choose_fields(records, request, tally, label), records)
    for record in records:
        text = _text_of(record, tally.fields or ["text"])
        if len(text) > fields.MAX_RECORD_CHARS:
            raise fields.too_long(label)
        if text and not text.isspace():
            yield without_gutenberg([text], tally.drop) if "***" in text else [text]
        elif request.reader > 2 and (ids := _ids_of(record, tally.fields)):
            yield [ids]
        else:
            tally.passed_over += 1


def _choose_fields(
    records: Iterator[object], request: DataRequest, tally: Tally, label: str
) -> list[object]:
    """Gives back the records that it looked at."""
    head, size = [], 0
    for record in islice(records, fields.RECORDS_TO_JUDGE_BY):
        head.append(record)
        if (size := size + len(str(record))) > HEAD_CHARS:
            break
    if objects := [record for record in head if isinstance(record, dict)]:
        tally.fields = fields.choose_fields(objects, request.text_field, label)
    return head


def _text_of(record: object, names: list[str]) -> str:
    if isinstance(record, dict):
        text = "\n".join([fields.as_text(fields.value_of(record, name)) for name in names])
    else:
        text = fields.as_text(record) if isinstance(record, str | list) else ""
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _ids_of(record: object, names: list[str]) -> list[int]:
    if not isinstance(record, dict):
        return []
    return [token for name in names for token in fields.as_ids(record, name)]
