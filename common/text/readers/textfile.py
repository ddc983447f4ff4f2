"""Read one file as a stream of text. Its first bytes say if it is compressed, whatever its name."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ...support.errors import UserError, one_line
from . import fields

BLOCK_BYTES = 2**20
LFS_POINTER = b"version https://git-lfs"
COMPRESSIONS = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame
    "xz": rb"\xfd7zXZ",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
}
BOMS = {  # UTF-32's little-endian mark begins with UTF-16's, so it goes first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
BINARY_FORMATS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive, such as .xlsx, .docx or .epub",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"\xd0\xcf\x11\xe0": "an old Office file, such as .xls or .doc",
    b"SQLite format 3": "a database",
    b"\x89HDF": "HDF5",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"GGUF\x03": "a model for llama.cpp",
}


def format_suffix(name: str) -> str:
    """.jsonl for a.JSONL.gz."""
    return Path(re.sub(r"\.(gz|gzip|zst|zstd|xz|bz2)$", "", name.lower())).suffix


def compression_of(head: bytes) -> str | None:
    return next((kind for kind, magic in COMPRESSIONS.items() if re.match(magic, head)), None)


@contextmanager
def unpacked(path: Path, label: str) -> Iterator[tuple[Any, Any]]:
    """The file, and the stream of its contents: the same, unless it is compressed."""
    try:
        with path.open("rb") as file:
            stream: Any = file
            if (kind := compression_of(file.peek(10))) == "zstd":
                import pyarrow as pa  # unlike zstandard, it notices a file that is cut short

                stream = pa.CompressedInputStream(file, "zstd")
            elif kind:
                stream = {"gzip": gzip, "xz": lzma, "bzip2": bz2}[kind].open(file)
            yield file, stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if cause := getattr(error, "strerror", None):
            raise UserError(f"Cannot read {label}: {cause}. Check its permissions.") from None
        raise UserError(f"{label} is a damaged {kind} file ({error}). Fetch it again.") from None


def read_blocks(
    path: Path, label: str, encoding: str | None, progress: Callable[[int], object] = int
) -> Iterator[str]:
    """Decoded text with every line end as \\n. A byte-order mark overrules `encoding`."""
    with unpacked(path, label) as (file, stream):
        head = stream.read(BLOCK_BYTES)
        bom = next((mark for mark in BOMS if head.startswith(mark)), b"")
        codec = BOMS.get(bom) or encoding or "utf-8"
        if codec in ("utf-16", "utf-32"):
            raise UserError(f"{label} has no byte-order mark. Use --encoding {codec}-le or -be.")
        if not codec.startswith(("utf-16", "utf-32")):
            _refuse_binary(head[:8192], label)
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), True)
        position, line, reported = len(bom), 1, 0
        rest = iter(partial(stream.read, BLOCK_BYTES), b"")
        for raw in chain([head.removeprefix(bom)], rest, [b""]):
            position += len(raw)
            try:
                text = decoder.decode(raw, final=not raw)
            except UnicodeDecodeError as error:
                raise _not_decodable(error, label, codec, position, line) from None
            progress(file.tell() - reported)
            line, reported = line + text.count("\n"), file.tell()
            if text:
                yield text


def lines_of(blocks: Iterable[str], label: str) -> Iterator[str]:
    """With their line ends, and without the byte-order marks that `cat` leaves between files."""
    rest = ""
    for block in blocks:
        *lines, rest = (rest + block).split("\n")  # splitlines would also cut at U+2028
        yield from (line.removeprefix("\ufeff") + "\n" for line in lines)
        if len(rest) > fields.MAX_RECORD_CHARS:
            raise fields.too_long(label)
    yield rest


def _refuse_binary(head: bytes, label: str) -> None:
    if head.startswith(LFS_POINTER):
        raise UserError(f"{label} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    kind = next((kind for magic, kind in BINARY_FORMATS.items() if head.startswith(magic)), None)
    if head[257:262] == b"ustar" and 0 in head:
        kind = "a tar archive"
    controls = len(re.findall(rb"[\x00-\x07\x0e-\x1a]", head))  # a stray one is still text
    if kind or controls > max(len(head) / 20, 8) or controls > len(head) / 3:
        raise UserError(
            f"{label} is a binary file{f' ({kind})' if kind else ''}, not text. "
            "Unpack it, or export it as plain text or CSV. Name a file of tokens .bin."
            + ("" if kind else " For UTF-16 with no byte-order mark, add --encoding utf-16-le.")
        )


def _not_decodable(
    error: UnicodeDecodeError, label: str, codec: str, end: int, line: int
) -> UserError:
    """The error holds one block of bytes, which starts in this `line` and stops at byte `end`."""
    from charset_normalizer import from_bytes

    block, before = error.object, error.object[: error.start]
    line += before.decode(codec, "replace").count("\n")
    is_last = error.end == len(block)
    fault = "ends inside a character: it is cut short, or is" if is_last else "is"
    message = (
        f"{label} {fault} not valid {codec.upper()}: byte 0x{block[error.start]:02x} at position "
        f"{end - len(block) + error.start} (line {line}). Save it as UTF-8, or name its encoding "
        "with --encoding; cp1252 is a common one."
    )
    whole_lines = block[before.rfind(b"\n") + 1 :].rsplit(b"\n", 1)[0]
    if guess := from_bytes(whole_lines, cp_exclusion=[codec]).best():
        shown = one_line(str(guess).partition("\n")[0][:80].strip())
        message += f' A guess is --encoding {guess.encoding} if it should read "{shown}".'
    return UserError(message)
