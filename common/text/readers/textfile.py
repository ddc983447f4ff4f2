"""Read one file as a stream of text, however it was saved."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from ...support.errors import UserError
from .charsets import advice
from .compression import unpacked

BLOCK_BYTES = 2**20
COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$")
CONTROL_CODE = rb"[\x00-\x07\x0e-\x1a]"
LFS_POINTER = b"version https://git-lfs"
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
GUTENBERG_MARKER = re.compile(
    r"^\ufeff?\*\*\* ?(START|END) OF (?:THE|THIS) PROJECT GUTENBERG[^*]{0,300}\*\*\* *\n?",
    re.MULTILINE | re.IGNORECASE,
)


def format_suffix(name: str) -> str:
    """.jsonl for a.JSONL.gz."""
    return Path(COMPRESSED_SUFFIX.sub("", name.lower())).suffix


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
    offset, line, only_ascii = len(bom), 1, True
    for raw in chain([head[len(bom) :]], raw_blocks, [None]):
        offset += len(raw or b"")
        try:
            text = newlines.decode(decoder.decode(raw or b"", raw is None), raw is None)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(codec, "replace")
            line += newlines.decode(before, True).count("\n")
            if raw is None and not (only_ascii and len(error.object) == 1):
                raise UserError(
                    f"{label} ends inside a character: it is cut short. Fetch or save it again."
                ) from None
            raise UserError(
                f"{label} is not valid {codec.upper()}: byte 0x{error.object[error.start]:02x} at "
                f"position {offset - len(error.object) + error.start} (line {line}). "
                + ("It is cut short, or in another encoding. " if raw is None else "")
                + advice(error, codec)
            ) from None
        only_ascii = only_ascii and text.isascii()
        line += text.count("\n")
        if text:
            yield text


def _raw_blocks(path: Path, label: str, progress: Callable[[int], object]) -> Iterator[bytes]:
    with unpacked(path, label) as (file, stream):
        done = 0
        while block := stream.read(BLOCK_BYTES):
            progress(file.tell() - done)
            done = file.tell()
            yield block


def _refuse_binary(head: bytes, label: str) -> None:
    sample = head[:8192]
    if sample.startswith(LFS_POINTER):
        raise UserError(f"{label} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    kind = next((kind for magic, kind in BINARY_FORMATS.items() if sample.startswith(magic)), None)
    if sample[257:262] == b"ustar" and 0 in sample:
        kind = "a tar archive"
    controls = len(re.findall(CONTROL_CODE, sample))  # a stray one is still text
    if kind or controls > max(len(sample) / 20, 8) or controls > len(sample) / 3:
        raise UserError(
            f"{label} is a binary file{f' ({kind})' if kind else ''}, not text. "
            "Unpack it, or export it as plain text or CSV. Name a file of tokens .bin."
            + ("" if kind else " For UTF-16 with no byte-order mark, add --encoding utf-16-le.")
        )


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
