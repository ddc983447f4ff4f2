"""Records from JSON Lines or a JSON array, one at a time, however large the file."""

import json
import re
from collections.abc import Iterator
from itertools import chain

from ..support.errors import UserError
from . import fields

BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files joined with cat keep their byte-order marks
CONVERSATION_LINES = re.compile(r'\s*\[\s*\{\s*"(role|from)".*\]\s*\n\s*\[')
WRAPPERS = ("data", "records", "items", "rows", "results", "documents", "examples", "train")


def starts_with_record(head: str) -> bool:
    try:
        first = json.loads(head.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and isinstance(first.get("text"), str)


def json_records(blocks: Iterator[str], label: str) -> Iterator[object]:
    head = next(blocks, "")
    arrays_are_records = bool(CONVERSATION_LINES.match(head))
    for value in _values(chain([head], blocks), label, arrays_are_records):
        if isinstance(value, dict) and "text" not in value:
            inside = [value[name] for name in WRAPPERS if isinstance(value.get(name), list)]
            if len(inside) == 1 and not any(fields.folded(k) in fields.TEXT_NAMES for k in value):
                yield from inside[0]
                continue
        yield value


def _values(blocks: Iterator[str], label: str, arrays_are_records: bool) -> Iterator[object]:
    """Each value at the top or in an array there. json's own decoder forgives NaN and raw tabs."""
    decode = json.JSONDecoder(strict=False).raw_decode
    text, place, lines_before, in_array, ended = "", 0, 0, False, False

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
