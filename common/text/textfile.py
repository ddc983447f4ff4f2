"""Read one file as a stream of text, however it was saved."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from ..support.errors import UserError

BLOCK_BYTES = 2**20
MAX_JSON_LINE = 2**26
BOMS = {  # UTF-32's little-endian mark begins with UTF-16's, so it goes first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
BINARY_FORMATS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive, such as .docx or .epub",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"PAR1\x15": "a Parquet table",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"BZh91AY": "a bzip2 archive",
}
GUTENBERG_MARKER = re.compile(
    r"^\ufeff?\*\*\* ?(START|END) OF (?:THE|THIS) PROJECT GUTENBERG[^*]{0,300}\*\*\* *\n?",
    re.MULTILINE | re.IGNORECASE,
)


def read_blocks(
    path: Path, label: str, encoding: str | None, progress: Callable[[int], object]
) -> Iterator[str]:
    """Decoded text with every line end as \\n. A byte-order mark overrules `encoding`."""
    raw_blocks = _raw_blocks(path, label, progress)
    head = next(raw_blocks, b"")
    bom = next((mark for mark in BOMS if head.startswith(mark)), b"")
    codec = BOMS.get(bom) or encoding or "utf-8"
    if not codec.startswith(("utf-16", "utf-32")):
        _refuse_binary(head, label)
    elif not bom and not codec.endswith("e"):
        raise UserError(f"{label} has no byte-order mark. Use --encoding {codec}-le or {codec}-be.")
    decoder = codecs.getincrementaldecoder(codec)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    offset, line = len(bom), 1
    for raw in chain([head[len(bom) :]], raw_blocks, [None]):
        offset += len(raw or b"")
        try:
            text = newlines.decode(decoder.decode(raw or b"", raw is None), raw is None)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(codec, "replace")
            line += newlines.decode(before, True).count("\n")
            raise UserError(
                f"{label} is not valid {codec.upper()}: byte 0x{error.object[error.start]:02x} at "
                f"position {offset - len(error.object) + error.start} (line {line}). Name its "
                "encoding with --encoding, such as --encoding cp1252 or --encoding latin-1."
            ) from None
        line += text.count("\n")
        if text:
            yield text


def _raw_blocks(path: Path, label: str, progress: Callable[[int], object]) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            done = 0
            while block := stream.read(BLOCK_BYTES):
                progress(file.tell() - done)
                done = file.tell()
                yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{label} is a damaged gzip file ({error}). Fetch it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {label}: {error.strerror}. Check its permissions.") from None


def _refuse_binary(head: bytes, label: str) -> None:
    sample = head[:8192]
    kind = next((kind for magic, kind in BINARY_FORMATS.items() if sample.startswith(magic)), None)
    if sample[257:262] == b"ustar" and 0 in sample:
        kind = "a tar archive"
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if kind is None and max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 50:
        raise UserError(
            f"{label} looks like UTF-16 without a byte-order mark. "
            f"Use --encoding utf-16-{'le' if odd > even else 'be'}."
        )
    controls = len(re.findall(rb"[\x00-\x07\x0e-\x1a]", sample))  # a stray one is still text
    if kind or controls > max(len(sample) / 20, 8):
        raise UserError(
            f"{label} is a binary file{f' ({kind})' if kind else ''}, not text. "
            "Unpack it or export it as plain text first."
        )


def looks_like_json_lines(name: str, head: str) -> bool:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix in (".jsonl", ".ndjson", ".json"):
        return True
    try:
        first = json.loads(head.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and isinstance(first.get("text"), str)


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
        if len(rest) > BLOCK_BYTES // 8:
            near_end = len(rest) - 400
            edge = rest.find("\n***", near_end) + 1 or rest.rfind("\n", near_end) + 1 or len(rest)
            yield rest[:edge]
            rest = rest[edge:]
        rest += block
    yield rest
