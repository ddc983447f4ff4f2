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

NOT_BETWEEN_RECORDS = re.compile(r"[^\s,\ufeff]")  # files joined by cat keep their byte-order marks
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
    head, text, line, in_array, retry_at = next(blocks, ""), "", 1, False, 0
    arrays_are_records = CONVERSATION_LINES.match(head)
    for block in chain([head], blocks, [""]):  # an empty block marks the end
        text += block
        if block and len(text) < retry_at:
            continue
        place = 0
        while found := NOT_BETWEEN_RECORDS.search(text, place):
            place = found.start()
            if not arrays_are_records and found[0] == ("]" if in_array else "["):
                in_array, place = not in_array, place + 1
                continue
            try:
                value, end = decode(text, place)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply, or a huge number")
                if block and (getattr(error, "pos", 0) > len(text) - 16 or "Unterminated" in cause):
                    break
                line += text.count("\n", 0, place)
                raise UserError(
                    f"{label}, line {line:,}, is not valid JSON ({cause}). Mend it: a record looks "
                    'like {"text": "..."}, one on each line or all in one array.'
                ) from None
            if block and end == len(text):  # a number may go on in the next block
                break
            yield value
            place = end
        line, text = line + text.count("\n", 0, place), text[place:]
        if len(text) > fields.MAX_RECORD_CHARS:
            raise fields.too_long(f"{label}, line {line:,},")
        retry_at = min(2 * len(text), fields.MAX_RECORD_CHARS)  # doubling keeps the retries few
    if in_array:
        raise UserError(f"{label} ends inside its JSON array: it is cut short. Fetch it again.")
