"""Records from JSON Lines or a JSON array, one at a time, however large the file."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from ...support.errors import UserError
from . import fields
from .textfile import format_suffix

BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files joined with cat keep their byte-order marks
CONVERSATION_LINES = re.compile(r'\s*\[\s*\{\s*"(role|from)".*\]\s*\n\s*\[')
WRAPPERS = ("data", "records", "items", "rows", "results", "documents", "examples", "train")


def looks_like_json_lines(name: str, head: str) -> bool:
    """By the file's ending, or by a first line that is a record with a text."""
    if format_suffix(name) in (".json", ".jsonl", ".ndjson"):
        return True
    with suppress(ValueError, RecursionError, TypeError, KeyError):
        return isinstance(json.loads(head.lstrip().partition("\n")[0])["text"], str)
    return False


def json_records(blocks: Iterator[str], label: str, refuse_table: bool = False) -> Iterator[object]:
    for number, value in enumerate(_values(blocks, label)):
        is_checked = refuse_table and number == 0 and isinstance(value, dict)
        if is_checked and (_split_rows(value) or _keyed_rows(value, set(), is_whole_file=False)):
            raise UserError(f"{label} holds a whole table. Give it a name that ends in .json.")
        rows = _wrapped_rows(value)
        yield from [value] if rows is None else rows


def json_table(blocks: Iterator[str], label: str, wanted: Sequence[str]) -> Iterator[object]:
    """As json_records, and also the layouts in which pandas and datasets save a whole table."""
    names = {fields.folded(name) for name in wanted or (*fields.TEXT_NAMES, *fields.ID_NAMES)}
    values = _values(blocks, label)
    head = list(islice(values, 2))
    if head and isinstance(head[0], list):
        yield from _array_rows(chain(head, values), names, bool(wanted))
        return
    for value in chain(head, values):
        rows = _split_rows(value)
        if rows is None and not (isinstance(value, dict) and names & set(WRAPPERS) & set(value)):
            rows = _wrapped_rows(value)
        if rows is None and isinstance(value, dict) and not any("." in name for name in wanted):
            rows = _keyed_rows(value, names, is_whole_file=len(head) == 1)
        yield from [value] if rows is None else rows


def _wrapped_rows(value: object) -> list | None:
    """{"version": 2, "data": [record, ...]}"""
    if not isinstance(value, dict) or any(fields.folded(k) in fields.TEXT_NAMES for k in value):
        return None
    inside = [value[name] for name in WRAPPERS if isinstance(value.get(name), list)]
    return inside[0] if len(inside) == 1 else None


def _split_rows(value: Any) -> list | None:
    """{"columns": [name, ...], "data": [[cell, ...], ...]}"""
    with suppress(KeyError, TypeError, ValueError):
        names = [str(name) for name in value["columns"]]
        if all(isinstance(row, list) for row in value["data"]):
            return [dict(zip(names, row, strict=False)) for row in value["data"]]
    return None


def _keyed_rows(table: dict, names: set[str], is_whole_file: bool) -> list | None:
    """{row: record}, {column: {row: cell}} or {column: [cell, ...]}"""
    parts = list(table.values())
    if parts and all(map(str.isdigit, table)):  # a record's own fields may be numbered too
        is_record = isinstance(parts[0], dict) and not all(map(str.isdigit, parts[0]))
        if is_record or (is_whole_file and not isinstance(parts[0], dict)):
            return parts
    if parts and all(isinstance(part, dict) for part in parts):
        labels = dict.fromkeys(chain(*parts))
        is_numbered = all(map(str.isdigit, labels))
        if not is_numbered and not (is_whole_file and labels.keys() == parts[0].keys()):
            return None
        # Without a name to go by, a table is taken to have more rows than columns.
        is_long = len(labels) > len(table) and not _named(labels, names)
        if is_numbered or is_long or _named(table, names):
            return [{name: table[name].get(label) for name in table} for label in labels]
        return parts
    are_columns = all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
    # One conversation, or one row of ids, is a single record and not a column.
    if is_whole_file and are_columns and any(p and isinstance(p[0], str | list) for p in parts):
        return [dict(zip(table, row, strict=True)) for row in zip(*parts, strict=True)]
    return None


def _array_rows(rows: Iterator[Any], names: set[str], is_asked: bool) -> Iterator[object]:
    """[[cell, ...], ...]. Unless the first row is a header, the columns are called 0, 1, 2..."""
    head = list(islice(rows, fields.RECORDS_TO_JUDGE_BY))
    width = len(head[0])
    is_table = all(isinstance(row, list) and len(row) == width for row in head)
    if not is_table or any(isinstance(cell, dict) for cell in head[0]):
        return chain(head, rows)
    columns = ([fields.is_prose(str(cell)) for cell in cells] for cells in zip(*head, strict=True))
    if not is_asked and all(sum(column) > len(head) / 2 for column in columns):
        return chain(head, rows)  # with no label or id, a row is a document in paragraphs
    has_header = _named(head[0], {name for name in names if not name.isdigit()})
    header = head.pop(0) if has_header else range(width)
    return (
        dict(zip(map(str, header), row, strict=False)) if isinstance(row, list) else row
        for row in chain(head, rows)
    )


def _named(keys: Iterable[object], names: set[str]) -> bool:
    return any(fields.folded(key) in names for key in keys)


def _values(blocks: Iterator[str], label: str) -> Iterator[Any]:
    """Each value at the top or in an array there. json's own decoder forgives NaN and raw tabs."""
    decode = json.JSONDecoder(strict=False).raw_decode
    text, place, lines_before, in_array, ended = next(blocks, ""), 0, 0, False, False
    arrays_are_records = CONVERSATION_LINES.match(text)

    def here() -> str:
        return f"{label}, line {lines_before + text.count(chr(10), 0, place) + 1:,},"

    while True:
        gap = BETWEEN_RECORDS.match(text, place)
        place = gap.end() if gap else place
        if not arrays_are_records and text.startswith("]" if in_array else "[", place):
            in_array, place = not in_array, place + 1
            continue
        if ended and place == len(text):
            break
        try:
            value, end = decode(text, place)
            if ended or end < len(text):  # a number may go on in the next block
                place = end
                yield value
                continue
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply, or a huge number")
            near_end = getattr(error, "pos", 0) > len(text) - 16 or "Unterminated" in cause
            if ended or not near_end:
                raise UserError(
                    f"{here()} is not valid JSON ({cause}). Mend it: a record looks like "
                    '{"text": "..."}, one on each line or all in one array.'
                ) from None
        if len(text) - place > fields.MAX_RECORD_CHARS:
            raise fields.too_long(here())
        lines_before += text.count("\n", 0, place)
        parts, unread = [text[place:]], len(text) - place
        wanted = min(unread, fields.MAX_RECORD_CHARS - unread)  # doubling keeps the retries few
        while wanted >= 0 and not ended:
            parts.append(block := next(blocks, ""))
            wanted, ended = wanted - len(block), not block
        text, place = "".join(parts), 0
    if in_array:
        raise UserError(f"{label} ends inside its JSON array: it is cut short. Fetch it again.")
