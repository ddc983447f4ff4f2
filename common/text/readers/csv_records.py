"""Records from CSV and TSV. We find the delimiter and the header, and the csv module reads."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from statistics import multimode

from ...support.errors import UserError, quoted
from . import fields
from .fields import folded
from .textfile import lines_of

DELIMITERS = ",;\t|"
LINES_TO_JUDGE_BY = 200


def csv_records(
    blocks: Iterable[str], label: str, suffix: str, wanted: Sequence[str], rules: int
) -> Iterator[dict | None]:
    """None stands for a row that is no record: a title, or the header once more."""
    csv.field_size_limit(max(csv.field_size_limit(), fields.MAX_RECORD_CHARS))
    lines = lines_of(blocks, label)
    head = list(islice(lines, LINES_TO_JUDGE_BY))
    names = {folded(name) for name in wanted or fields.TEXT_NAMES}
    dialect, header_row = _layout(head, suffix, names, rules)
    reader = csv.reader(chain(head, lines), strict=True, **dialect)
    header: list[str] = []
    line = 1
    try:
        for number, row in enumerate(reader):
            if number == header_row:
                header = _header(row, names, label)
            elif number < header_row or [cell.strip() for cell in row] == header:
                yield from [None] if _is_filled(row) else []
            elif _is_filled(row[len(header) :]):
                raise UserError(
                    f"{label}, line {line:,}, has {len(row)} cells under a header of {len(header)}."
                    f" Put quotation marks around a text that holds {dialect['delimiter']!r}."
                )
            elif rules == 3 and (merged := _split_by_rules_3(row, dialect["delimiter"])):
                yield from (dict(zip(header, cells, strict=False)) for cells in merged)
            elif _is_filled(row):
                yield {name: cell for name, cell in zip(header, row, strict=False) if name}
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise fields.too_long(f"{label}, line {line:,},") from None
        raise UserError(
            f"{label}, line {line:,}, is not valid CSV ({error}). It is cut short, or a quotation "
            "mark inside a quoted cell is not doubled. Mend it, or export it again."
        ) from None


def _layout(head: list[str], suffix: str, names: set[str], rules: int) -> tuple[dict, int]:
    """csv.Sniffer is misled by prose and by titles, so try each delimiter on the first rows."""
    trials = []
    for delimiter in dict.fromkeys(("\t" if suffix == ".tsv" else "") + DELIMITERS):
        dialect: dict = {"delimiter": delimiter}
        rows, well_quoted = _rows(head, dialect)
        if not well_quoted and delimiter == "\t":  # much TSV is written with no quoting at all
            dialect["quoting"] = csv.QUOTE_NONE
        named = [i for i, row in enumerate(rows[:20]) if names & set(map(folded, row))]
        place = _first_after_titles(rows, named) if rules > 3 else _old_header(rows, named, rules)
        header = rows[place] if rows else []
        if len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]):
            dialect["skipinitialspace"] = True
        fitting = sum(len(row) == len(header) for row in rows) / max(sum(map(bool, rows)), 1)
        score = (place in named, len(header) > 1 and fitting > 0.5, fitting, well_quoted)
        is_exact = rules > 3 and well_quoted and len(header) > 1 and fitting == 1
        trials.append(((is_exact, *score), dialect, place))
    return max(trials, key=lambda trial: trial[0])[1:]


def _first_after_titles(rows: list[list[str]], named: list[int]) -> int:
    """A title ends further left than most rows do, and none of its cells names a field of text."""
    ends = [max((n for n, cell in enumerate(row, 1) if cell.strip()), default=0) for row in rows]
    usual = _commonest(ends)
    first = next((place for place, end in enumerate(ends) if end >= usual or place in named), 0)
    # A spreadsheet's merged headings leave gaps, in the row above the columns' own names.
    is_merged = first + 1 in named and first not in named and "" in rows[first][1:]
    return first + 1 if is_merged else first


def _commonest(widths: list[int]) -> int:
    return max(multimode(filter(None, widths)), default=0)


def _rows(head: list[str], dialect: dict) -> tuple[list[list[str]], bool]:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # the real reading reports it, with its line
        rows.extend(csv.reader(head, **dialect))
    try:
        list(csv.reader(head, strict=True, **dialect))
    except csv.Error as error:
        return rows, "end of data" in str(error)  # the head may end inside a cell
    return rows, True


def _header(row: list[str], names: set[str], label: str) -> list[str]:
    header = [cell.strip() for cell in row]
    if twice := [n for n in header if folded(n) in names and header.count(n) > 1]:
        raise UserError(f"{label} has two columns called {quoted(twice[0])}. Rename one.")
    is_data = any(re.search(r"^\d+$|\n|.{60}|\s.*[.!]$|。", cell) for cell in header)
    is_data = is_data or (len(header) == 1 and len(header[0].split()) > 3)
    if is_data and not names & set(map(folded, header)):
        raise fields.NoTextField(
            f"{label} seems to have no header row. Add one that calls the text's column text, or "
            "name that column's first cell in --text-field."
        )
    return header


def _is_filled(row: list[str]) -> bool:
    return any(map(str.strip, row))


# Earlier rules misread some valid files. A run that began with them needs its tokens to resume.


def _old_header(rows: list[list[str]], named: list[int], rules: int) -> int:
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = _commonest(filled)
    full = [place for place, count in enumerate(filled) if count >= usual]
    if rules == 3 and full and rows[0][:1] == [""] and filled[0] == usual - 1 > 0:
        full.insert(0, 0)  # pandas gives the column of its index no name
    return ([place for place in named if place in full] or named or full or [0])[0]


def _split_by_rules_3(row: list[str], delimiter: str) -> list[list[str]]:
    """A cell whose lines look like rows was put down to a stray quotation mark."""
    spanning = [place for place, cell in enumerate(row) if "\n" in cell]
    if len(spanning) != 1 or len(row) < 2:
        return []
    cells = [f'"{cell}"' if place in spanning else cell for place, cell in enumerate(row)]
    rows = [line.split(delimiter) for line in delimiter.join(cells).split("\n") if line]
    if not all(len(part) == len(row) and part[0].strip() for part in rows):
        return []
    return rows if delimiter == "\t" or all(part[0].isdigit() for part in rows) else []
