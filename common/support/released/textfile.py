"""Release 0.1's reading of JSON Lines, which its runs need in order to resume."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...text.json_records import starts_with_record
from ...text.textfile import BINARY_FORMATS as BINARY_FORMATS
from ...text.textfile import BLOCK_BYTES as BLOCK_BYTES
from ...text.textfile import BOMS as BOMS
from ...text.textfile import GUTENBERG_MARKER as GUTENBERG_MARKER
from ...text.textfile import read_blocks as read_blocks
from ...text.textfile import without_gutenberg as without_gutenberg
from ..errors import UserError

MAX_JSON_LINE = 2**26


def looks_like_json_lines(name: str, head: str) -> bool:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    return suffix in (".jsonl", ".ndjson", ".json") or starts_with_record(head)


def json_texts(blocks: Iterable[str], label: str) -> Iterator[str]:
    """The "text" field of each line."""
    for number, line in enumerate(_lines(blocks, label), start=1):
        line = line.lstrip("\ufeff")  # files joined with cat keep their byte-order marks
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            cause = f"is not valid JSON ({getattr(error, 'msg', 'nested too deeply')})"
        else:
            if isinstance(record, dict) and isinstance(record.get("text"), str):
                yield record["text"].replace("\r\n", "\n").replace("\r", "\n")
                continue
            keys = f" (it has {list(record)[:8]})" if isinstance(record, dict) else ""
            cause = f'has no "text" field that holds a string{keys}'
        raise UserError(
            f"{label}, line {number}, {cause}. "
            'JSON Lines needs one object on each line, like {"text": "..."}.'
        )


def _lines(blocks: Iterable[str], label: str) -> Iterator[str]:
    rest = ""
    for block in blocks:
        *lines, rest = (rest + block).split("\n")  # splitlines would also cut at U+2028
        yield from lines
        if len(rest) > MAX_JSON_LINE:
            raise UserError(
                f"{label} has a line of over {MAX_JSON_LINE:,} characters. "
                "Put one JSON object on each line, or save that text as a .txt file."
            )
    yield rest
