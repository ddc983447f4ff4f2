"""Ready-made tokens, used where they lie: nanoGPT's and llm.c's .bin, and build-nanogpt's .npy."""

import re

import numpy as np

from ..support.errors import UserError, first_line
from .compression import compression_of, first_bytes
from .corpus import Source
from .textfile import BINARY_FORMATS, BOMS
from .tokenizer import Tokenizer
from .tokens import Shard, TokenChain, digest, sample

LLMC_HEADER_BYTES = 1024
LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by magic number: GPT-2's, Llama 3's
NPY_MAGIC = b"\x93NUMPY"
CHECKED_WINDOWS = 32


def holds_tokens(source: Source) -> bool:
    head = first_bytes(source.path, source.label)
    if head.startswith(NPY_MAGIC) or int.from_bytes(head[:4], "little") in LLMC_DTYPES:
        return True
    if source.path.suffix.lower() != ".bin" or head.startswith((*BINARY_FORMATS, *BOMS)):
        return False
    # Letters would pass for ids. But common ids are small, so their high bytes are control codes.
    return bool(re.search(rb"[\x00-\x08\x0e-\x1a]", head)) and not compression_of(head)


def find_shard(source: Source) -> Shard:
    path, label = source.path, source.label
    head, size = first_bytes(path, label), path.stat().st_size
    if head.startswith(NPY_MAGIC):
        return _npy_shard(source)
    if dtype := LLMC_DTYPES.get(int.from_bytes(head[:4], "little")):
        count = int.from_bytes(head[8:12], "little")
        if size != LLMC_HEADER_BYTES + count * np.dtype(dtype).itemsize:
            raise UserError(
                f"{label} is cut short or damaged: its header promises {count:,} tokens, and it "
                f"has {size:,} bytes. Fetch it again."
            )
        return Shard(path, label, count, LLMC_HEADER_BYTES, dtype)
    if size % 2:
        raise UserError(f"{label} is cut short, or is not 16-bit tokens. Fetch or make it again.")
    return Shard(path, label, size // (width := _width(head, size)), dtype=f"<u{width}")


def check_ids(shard: Shard, tokenizer: Tokenizer) -> tuple[str, int]:
    """Judge by a sample. Gives its digest and its highest id."""
    ids = sample(TokenChain([shard], tokenizer.vocab_size), CHECKED_WINDOWS)
    highest = int(ids.max(initial=0))
    never_merged = highest < 256 < np.count_nonzero(ids) and bool(tokenizer.merges)
    # nanoGPT writes meta.pkl for a table of characters. Unpickling it could run any code.
    has_own_table = shard.path.with_name("meta.pkl").exists() and highest < tokenizer.vocab_size / 2
    if never_merged or has_own_table:
        name = "GPT-2" if tokenizer.name == "gpt2" else f"the tokenizer {tokenizer.name}"
        raise UserError(
            f"{shard.label} has no id above {highest:,}: these are not {name}'s ids, but probably "
            "those of single characters. Give --data the source text."
        )
    return f"{shard.count}:{digest(ids)}", highest


def _width(head: bytes, size: int) -> int:
    """With no header, 32-bit and 64-bit ids show by their upper bytes, which are all zero."""
    for width in (8, 4):
        upper = (any(head[place::width]) for place in range(2, width))
        if size % width == 0 and sum(map(bool, head[::width])) > 16 and not any(upper):
            return width
    return 2


def _npy_shard(source: Source) -> Shard:
    try:
        array = np.load(source.path, mmap_mode="r", allow_pickle=False)
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise ValueError(f"it holds {array.dtype} in the shape {array.shape}")
    except (ValueError, EOFError) as error:
        raise UserError(
            f"{source.label} is cut short, or is not an array of token ids ({first_line(error)}). "
            "Save the ids as integers in one dimension."
        ) from None
    return Shard(source.path, source.label, array.size, array.offset, array.dtype.str)
