"""Which field of a record is the text, and how its value becomes a document."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress

from ...support.errors import UserError, quoted, some_of

MAX_RECORD_CHARS = 2**26
RECORDS_TO_JUDGE_BY = 100
TEXT_NAMES = ("text", "messages", "conversations", "content", "body", "document", "story")
ID_NAMES = ("input_ids", "token_ids", "tokens", "ids")
MASK = "attention_mask"
SPEAKER_AND_SPEECH = (("role", "content"), ("from", "value"))  # OpenAI's form, ShareGPT's


class NoTextField(UserError):
    """Inside a folder, this marks a table that is not the data."""


def too_long(place: str) -> UserError:
    return UserError(
        f"{place} has a record of over {MAX_RECORD_CHARS:,} characters. Look for a quotation mark "
        "that is never closed, split the record, or save its text as a .txt file."
    )


def folded(name: object) -> str:
    return str(name).strip().casefold()


def spelt(name: str, records: Sequence[dict]) -> str | None:
    """The field's name as the records spell it, or None if they lack it."""
    alike = [found for record in records for found in record if folded(found) == folded(name)]
    if alike and name not in alike:
        return alike[0]
    return name if alike or any(value_of(r, name) is not None for r in records) else None


def listed(names: Iterable[str]) -> str:
    return f"fields are {some_of([quoted(name) for name in names], 20) or 'none'}"


def choose_fields(records: Sequence[dict], wanted: Sequence[str], label: str) -> list[str]:
    """The fields asked for, else the obvious one."""
    names = list(dict.fromkeys(name for record in records for name in record))
    if missing := [name for name in wanted if spelt(name, records) is None]:
        lacks = f"{label} has no field {quoted(missing[0])}"
        raise NoTextField(f"{lacks}. Its {listed(names)}. Name one in --text-field.")
    if wanted:
        return [spelt(name, records) or name for name in wanted]
    texts = {name: [t for r in records if (t := as_text(r.get(name)))] for name in names}
    named = [found for name in TEXT_NAMES if (found := spelt(name, records))]
    if named and folded(named[0]) == "text":
        return named[:1]
    worded = [name for name in names if any(c.isalpha() for t in texts[name] for c in t[:99])]
    prose = [name for name in worded if sum(map(is_prose, texts[name])) > len(texts[name]) / 2]
    for candidates in ([n for n in named if n in worded], prose, worded if len(names) == 1 else []):
        if len(candidates) == 1:
            return candidates
        if candidates:
            break
    for name in filter(None, (spelt(name, records) for name in ID_NAMES)):
        if any(ids_in(record, [name]) for record in records):
            return [name]
    likely = [name for name in names if name in prose or not texts[name]] if prose else worded
    example = " ".join(map(quoted, likely[:4] or ["NAME"]))
    raise NoTextField(
        f"{label} has no obvious text field. Its {listed(names)}. Name one or more, as in "
        f"--text-field {example}."
    )


def is_prose(text: str) -> bool:
    """Words, where an id, a date or an address has none. Not every script spaces them."""
    start = text[:200]
    return sum(map(str.isalpha, start)) > 5 and (start.count(" ") > 0 or not start.isascii())


def value_of(record: dict, name: str) -> object:
    if name in record:
        return record[name]
    outer, dot, inner = name.partition(".")  # a.b reaches inside a
    if dot and isinstance(record.get(outer), dict):
        return value_of(record[outer], inner)
    return next((value for key, value in record.items() if folded(key) == folded(name)), None)


def as_text(value: object) -> str:
    """Empty for a value that holds none."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(filter(None, map(_list_item, value)))
    if isinstance(value, bytes):  # older Parquet writers leave strings unmarked
        with suppress(UnicodeDecodeError):
            return value.decode()
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return str(value) if is_number and value == value else ""  # pandas writes NaN for a gap


def ids_in(record: object, names: Sequence[str]) -> list[int]:
    """The token ids in these fields, less any padding."""
    found: list[int] = []
    for name in names:
        if isinstance(record, dict) and isinstance(ids := value_of(record, name), list):
            mask = record.get(MASK)
            is_padded = isinstance(mask, list) and len(mask) == len(ids)
            if set(map(type, ids)) == {int}:
                found += compress(ids, record[MASK]) if is_padded else ids
    return found


def _list_item(item: object) -> str:
    if not isinstance(item, dict):
        return item if isinstance(item, str) else ""
    for speaker, speech in SPEAKER_AND_SPEECH:
        if item.get(speaker) and (said := as_text(item.get(speech))):
            return f"{item[speaker]}: {said}"
    return as_text(item.get("text")) if item.get("type") == "text" else ""
