"""Open a file that may be compressed. Its first bytes say how, whatever its name."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...support.errors import UserError

MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame
    "xz": rb"\xfd7zXZ",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
}


def compression_of(head: bytes) -> str | None:
    return next((kind for kind, magic in MAGIC.items() if re.match(magic, head)), None)


def first_bytes(path: Path, label: str) -> bytes:
    with unpacked(path, label) as (file, _):
        return file.read(4096)


@contextmanager
def unpacked(path: Path, label: str) -> Iterator[tuple[Any, Any]]:
    """The file, and the stream of its contents: the same, unless it is compressed."""
    kind = None
    try:
        with path.open("rb") as file:
            kind = compression_of(file.peek(10)[:10])
            stream = _decompressor(kind, file) if kind else file
            yield file, stream  # the name keeps it alive: pyarrow's closes the file when it goes
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise UserError(
                f"Cannot read {label}: {error.strerror}. Check the file and its permissions."
            ) from None
        raise UserError(f"{label} is a damaged {kind} file ({error}). Fetch it again.") from None


def _decompressor(kind: str, file: Any) -> Any:
    if kind == "zstd":  # unlike zstandard's reader, this one notices a file that is cut short
        import pyarrow as pa

        return pa.CompressedInputStream(file, "zstd")
    return {"gzip": gzip, "xz": lzma, "bzip2": bz2}[kind].open(file)
