"""Records from Parquet and Arrow, a batch at a time."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..support.errors import UserError, first_line
from .compression import unpacked
from .wording import printable

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff"
BATCH_BYTES = 2**21
MAX_BATCH_ROWS = 512


def is_table(head: bytes, suffix: str) -> bool:
    if suffix in (".parquet", ".arrow", ".feather"):
        return True
    return head.startswith((PARQUET, ARROW_FILE, ARROW_STREAM))


def arrow_records(
    path: Path, label: str, fields: list[str] | None, progress: Callable[[int], object]
) -> Iterator[dict]:
    """With `fields`, no other column is read."""
    import pyarrow as pa

    size, done = path.stat().st_size, 0
    with ExitStack() as stack:
        file, stream = stack.enter_context(unpacked(path, label))
        if stream is not file:  # a table's index is at its end, so it must be seekable
            shutil.copyfileobj(stream, file := stack.enter_context(tempfile.TemporaryFile()))
        try:
            for batch, share in _batches(file, fields):
                progress(int(share * size) - done)
                done = int(share * size)
                for start in range(0, len(batch), MAX_BATCH_ROWS):
                    yield from batch.slice(start, MAX_BATCH_ROWS).to_pylist()
        except (pa.ArrowException, OSError, ValueError) as error:
            raise UserError(
                f"{label} is cut short, or is no Parquet or Arrow table "
                f"({printable(first_line(error))}). Fetch it again."
            ) from None


def _batches(file: Any, fields: list[str] | None) -> Iterator[tuple[Any, float]]:
    """Each batch, with the share of the file that is then read."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def columns(names: list[str]) -> list[str]:
        return [n for n in names if not fields or any(f"{f}.".startswith(f"{n}.") for f in fields)]

    size = file.seek(0, 2)
    file.seek(0)
    head = file.read(8)
    file.seek(0)
    if head.startswith(ARROW_STREAM):
        for batch in pa.ipc.open_stream(file):
            yield batch.select(columns(batch.schema.names)), file.tell() / size
    elif head == ARROW_FILE:
        reader = pa.ipc.open_file(file)
        for index in range(count := reader.num_record_batches):
            yield reader.get_batch(index).select(columns(reader.schema.names)), (index + 1) / count
    else:  # with a buffer, it reads pages and not whole row groups
        table = pq.ParquetFile(file, buffer_size=BATCH_BYTES, pre_buffer=False)
        rows, done, wanted = table.metadata.num_rows, 0, columns(table.schema_arrow.names)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            fitting = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            batch_rows = min(max(fitting, 1), MAX_BATCH_ROWS)
            for batch in table.iter_batches(batch_rows, [index], wanted, use_threads=False):
                done += len(batch)
                yield batch, done / rows
