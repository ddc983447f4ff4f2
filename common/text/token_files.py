"""Ready-made tokens, used where they lie: nanoGPT's and llm.c's .bin, and build-nanogpt's .npy."""

import re
from dataclasses import replace

import numpy as np

from ..support.errors import UserError, explained
from .corpus import Source
from .readers.textfile import BINARY_FORMATS, BOMS, compression_of, unpacked
from .tokenizer import MAX_VOCAB_SIZE, Tokenizer
from .tokens import Shard, TokenChain, digest, sample

LLMC_HEADER_BYTES = 1024
LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by magic number: GPT-2's, Llama 3's
NPY_MAGIC = b"\x93NUMPY"
CHECKED_WINDOWS = 32
UNLIKELY = "is unlikely to hold this tokenizer's ids"


def find_shard(source: Source, vocab_size: int = MAX_VOCAB_SIZE) -> Shard | None:
    """None if the file does not hold tokens."""
    path, label, size = source.path, source.label, source.size
    with unpacked(path, label) as (file, _):
        head = file.read(4096)
    if head.startswith(NPY_MAGIC):
        return _npy_shard(source)
    if dtype := LLMC_DTYPES.get(int.from_bytes(head[:4], "little")):
        count = int.from_bytes(head[8:12], "little")
        if size != LLMC_HEADER_BYTES + count * np.dtype(dtype).itemsize:
            raise UserError(f"{label} promises {count:,} tokens in {size:,} bytes. Fetch it again.")
        return Shard(path, label, count, dtype, LLMC_HEADER_BYTES)
    is_something_else = head.startswith((*BINARY_FORMATS, *BOMS)) or compression_of(head)
    # Letters would pass for ids. But common ids are small, so their high bytes are control codes.
    has_control_codes = re.search(rb"[\x00-\x08\x0e-\x1a]", head)
    if path.suffix.lower() != ".bin" or is_something_else or not has_control_codes:
        return None
    if size % 2:
        raise UserError(f"{label} is cut short, or is not 16-bit tokens. Fetch or make it again.")
    width = _width(head, size, vocab_size)
    return Shard(path, label, size // width, f"<u{width}")


def checked_shard(shard: Shard, tokenizer: Tokenizer, notes: list[str]) -> Shard:
    """Judge by a sample whether these are the tokenizer's ids."""
    ids = sample(TokenChain([shard], tokenizer.vocab_size), CHECKED_WINDOWS)
    highest = int(ids.max(initial=0))
    never_merged = highest < 256 < np.count_nonzero(ids) and bool(tokenizer.merges)
    # nanoGPT writes meta.pkl for a table of characters. Unpickling it could run any code.
    has_own_table = shard.path.with_name("meta.pkl").exists() and highest < tokenizer.vocab_size / 2
    if (never_merged or has_own_table) and not tokenizer.ids_only:
        raise UserError(
            f"{shard.label} has no id above {highest:,}: these are not {tokenizer.name}'s ids, but "
            "probably those of single characters. Give --data the source text, or give the number "
            "of different ids in --vocab-size."
        )
    doubt = _why_not_tokens(ids, shard)
    if 0 < highest < tokenizer.vocab_size // 8 and shard.count > tokenizer.vocab_size:
        doubt = doubt or f"no id above {highest:,} was seen, of {tokenizer.vocab_size:,}"
    if doubt and not any(UNLIKELY in note for note in notes):
        advice = "Check --tokenizer, and save ids as uint16 or in a .npy file"
        notes.append(f"warning: {shard.label} {UNLIKELY}: {doubt}. {advice}")
    return replace(shard, checksum=f"{shard.count}:{digest(ids)}")


def _why_not_tokens(ids: np.ndarray, shard: Shard) -> str:
    """Any bytes can be read as ids. This says what they look like instead, if anything."""
    if len(ids) < 256:
        return ""
    if (counts := np.bincount(ids)).max() > 0.9 * len(ids):
        return f"nearly all of it is the id {counts.argmax():,}"
    if shard.offset or shard.dtype != "<u2":  # a header says what the numbers are
        return ""
    # A tokenizer's commonest tokens have small ids. As floats, those would be below 0.0002.
    ids = ids[ids > 0]
    if np.mean(ids < 2048) < 0.01 and np.median(ids & 0x7FFF) > 0x2000:
        return "it looks like 16-bit floats"
    # The low byte of an id takes any value, while its high byte is mostly small.
    low, high = (np.bincount(byte, minlength=256) / len(ids) for byte in (ids & 255, ids >> 8))
    return "it looks like 8-bit numbers" if np.minimum(low, high).sum() > 0.85 else ""


def _width(head: bytes, size: int, vocab_size: int) -> int:
    """With no header, 32-bit and 64-bit ids show by their upper bits, which are all zero."""
    # But where all ids are tiny, two 16-bit ones can look like one large 32-bit id.
    limit = 2**16 if vocab_size <= 1024 else MAX_VOCAB_SIZE
    for width in (8, 4):
        if size % width == 0:
            ids = np.frombuffer(head, f"<u{width}")
            if np.count_nonzero(ids & 255) > 16 and ids.max() < limit:
                return width
    return 2


def _npy_shard(source: Source) -> Shard:
    fault = f"{source.label} is cut short, or is not an array of token ids"
    with explained(fault, "Save the ids as integers in one dimension.", ValueError, EOFError):
        array = np.load(source.path, mmap_mode="r", allow_pickle=False)
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise ValueError(f"it holds {array.dtype} in the shape {array.shape}")
    return Shard(source.path, source.label, array.size, array.dtype.str, array.offset)
