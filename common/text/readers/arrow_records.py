"""Records from Parquet and Arrow, a batch at a time."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from ...support.errors import explained
from .fields import MASK, folded
from .textfile import LFS_POINTER, format_suffix, unpacked

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff"
BATCH_BYTES = 2**21
MAX_BATCH_ROWS = 512


def is_arrow(path: Path, label: str) -> bool:
    with unpacked(path, label) as (_, stream):
        head = stream.read(len(LFS_POINTER))
    if format_suffix(path.name) in (".parquet", ".arrow", ".feather"):
        return head != LFS_POINTER  # read_blocks explains that one
    return head.startswith((PARQUET, ARROW_FILE, ARROW_STREAM))


def arrow_records(
    path: Path, label: str, fields: Sequence[str] = (), progress: Callable[[int], object] = int
) -> Iterator[dict]:
    """If the table has the `fields`, only they and any padding mask are read."""
    import pyarrow as pa

    size, done = path.stat().st_size, 0
    with unpacked(path, label) as (file, stream), ExitStack() as stack:
        if stream is not file:  # a table's index is at its end, so it must be seekable
            shutil.copyfileobj(stream, file := stack.enter_context(tempfile.TemporaryFile()))
        fault = f"{label} is cut short, or is no Parquet or Arrow table"
        with explained(fault, "Fetch it again.", pa.ArrowException, OSError, ValueError):
            for batch, share in _batches(file, fields):
                progress(int(share * size) - done)
                done = int(share * size)
                for start in range(0, len(batch), MAX_BATCH_ROWS):
                    rows = batch.slice(start, MAX_BATCH_ROWS)
                    for values in zip(*map(_values, rows.columns), strict=True):
                        yield dict(zip(rows.schema.names, values, strict=True))


def _batches(file: Any, fields: Sequence[str]) -> Iterator[tuple[Any, float]]:
    """Each batch, with the share of the file that is then read."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def columns(names: list[str]) -> list[str]:
        found = [[n for n in names if folded(f"{f}.").startswith(f"{folded(n)}.")] for f in fields]
        needed = {*chain(*found), MASK} if found and all(found) else set(names)
        return [name for name in names if name in needed]

    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if (head := file.peek(8)).startswith(ARROW_STREAM):
        for batch in pa.ipc.open_stream(file):
            yield batch.select(columns(batch.schema.names)), file.tell() / size
    elif head.startswith(ARROW_FILE):
        reader = pa.ipc.open_file(file)
        for index in range(count := reader.num_record_batches):
            yield reader.get_batch(index).select(columns(reader.schema.names)), (index + 1) / count
    else:  # with a buffer, it reads pages and not whole row groups
        table = pq.ParquetFile(file, buffer_size=BATCH_BYTES, pre_buffer=False)
        done, names = 0, columns(table.schema_arrow.names)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            fitting = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            batch_rows = min(max(fitting, 1), MAX_BATCH_ROWS)
            for batch in table.iter_batches(batch_rows, [index], names, use_threads=False):
                done += len(batch)
                yield batch, done / table.metadata.num_rows


def _values(column: Any) -> list:
    kind = _without_times(column.type)
    return [None] * len(column) if kind is None else column.cast(kind).to_pylist()


def _without_times(kind: Any) -> Any:
    """The type less its dates and times, which are never text, and which Python may not hold."""
    import pyarrow as pa

    if pa.types.is_struct(kind):
        parts = [(field, _without_times(field.type)) for field in kind]
        kept = [field.with_type(part) for field, part in parts if part is not None]
        return pa.struct(kept) if kept else None
    if pa.types.is_map(kind):
        return kind if _without_times(kind.item_type) == kind.item_type else None
    inner = getattr(kind, "value_type", None)  # of a list, or of categories
    if inner is not None and (part := _without_times(inner)) != inner:
        return None if part is None else pa.large_list(part)
    return None if pa.types.is_temporal(getattr(kind, "storage_type", kind)) else kind
