"""About how much text there is, known before any of it is tokenised."""

from .corpus import Source, builtin_text, split_sources
from .documents import Tally, read_text
from .folders import TOKENS
from .readers.textfile import format_suffix
from .request import DataRequest
from .token_files import find_shard, holds_tokens
from .tokenizer import END_OF_TEXT

BYTES_PER_TOKEN = 4
MEASURED_BYTES = 2**23
MEASURED_FILES = 500


def training_bytes(request: DataRequest) -> int:
    size = _text_bytes(request) if request.data else len(builtin_text().encode())
    if request.max_tokens:
        size = min(size, request.max_tokens * BYTES_PER_TOKEN)
    if request.val_data:
        return size
    if request.val_tokens:  # at least one byte a token, so a short text keeps a share
        return max(size - request.val_tokens * BYTES_PER_TOKEN, size // 10)
    return size * 9 // 10


def _text_bytes(request: DataRequest) -> int:
    """Reads the first files. The rest are taken to be like those with the same ending."""
    total, budget = 0.0, MEASURED_BYTES
    ratios: dict[str, float] = {}
    for index, source in enumerate(split_sources(request)[0]):
        ending = source.path.suffix.lower()
        if source.fetch:
            total += source.remote_bytes * _usual_ratio(source)
        elif holds_tokens(source):
            total += find_shard(source).count * BYTES_PER_TOKEN
        elif request.reader == 1:  # it reads tables as plain text
            total += source.path.stat().st_size * _usual_ratio(source)
        else:
            size = source.path.stat().st_size
            if ending not in ratios or (budget > 0 and index < MEASURED_FILES):
                text, stored = _measure(source, request)
                ratios[ending], budget = text / stored if text else 1.0, budget - text
                size *= bool(text)
            total += size * ratios[ending]
    return round(total)


def _measure(source: Source, request: DataRequest) -> tuple[int, int]:
    """Bytes of text, and the bytes of the file that held them."""
    text, read = 0, [0]
    for block in read_text(source, request, Tally(), read.append):
        if isinstance(block, list):
            text += len(block) * BYTES_PER_TOKEN
        else:
            text += len(block.removeprefix(END_OF_TEXT).encode(errors="replace"))
        if text > MEASURED_BYTES:
            return text, max(sum(read), 1)
    return text, source.path.stat().st_size


def _usual_ratio(source: Source) -> float:
    suffix = format_suffix(source.path.name)
    if suffix in TOKENS:
        return BYTES_PER_TOKEN / 2
    is_compressed = suffix != source.path.suffix.lower()
    return 2.7 if is_compressed else 1.7 if suffix == ".parquet" else 1.0
