"""About how much text will train, known before any of it is tokenised."""

from .corpus import Source, builtin_text, split_sources
from .documents import Tally, read_text
from .request import DataRequest
from .token_files import find_shard
from .tokenizer import END_OF_TEXT

BYTES_PER_TOKEN = 4  # roughly
MEASURED_BYTES, MEASURED_FILES = 2**23, 500  # the size of the rest of a text is estimated


def training_bytes(request: DataRequest) -> int:
    most = (request.max_tokens or 2**60) * BYTES_PER_TOKEN
    size = 0 if request.data else len(builtin_text().encode())
    ratios: dict[str, float] = {}  # files that are not read are like others with their ending
    for index, source in enumerate(split_sources(request)[0]):
        ending, text = source.path.suffix.lower(), 1
        if ending not in ratios or (size < MEASURED_BYTES and index < MEASURED_FILES):
            text, stored = _measure(source.fetched(), request)
            ratios[ending] = text / stored if text else 1.0
        size += round(source.size * ratios[ending]) if text else 0
        if (size := min(size, most)) == most:
            break
    if request.val_data:
        return size
    if request.val_tokens:  # at least one byte a token, so a short text keeps a share
        return max(size - request.val_tokens * BYTES_PER_TOKEN, size // 10)
    return size * 9 // 10


def _measure(source: Source, request: DataRequest) -> tuple[int, int]:
    """Bytes of text, and the bytes of the file that held them."""
    if shard := find_shard(source):
        return shard.count * BYTES_PER_TOKEN, source.size
    text, read = 0, [0]
    for block in read_text(source, request, Tally(), read.append):
        if isinstance(block, list):
            text += len(block) * BYTES_PER_TOKEN
        else:
            text += len(block.removeprefix(END_OF_TEXT).encode(errors="replace"))
        if text > MEASURED_BYTES:
            return text, max(sum(read), 1)
    return text, source.size
