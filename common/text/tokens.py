"""Many files of tokens, read as one array without loading any of them."""

import hashlib
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..support.errors import UserError

OPEN_SHARDS = 128  # each holds a file descriptor, and macOS allows 256
SAMPLE_WINDOW = 1024
PASSAGES = 32
SEARCHED_TOKENS = 2**26


@dataclass(frozen=True)
class Shard:
    path: Path
    label: str
    count: int
    offset: int = 0  # in bytes
    dtype: str = "<u2"

    def map(self) -> np.ndarray:
        try:
            return np.memmap(self.path, self.dtype, "r", self.offset, (self.count,))
        except (OSError, ValueError):
            raise UserError(f"The tokens of {self.label} are gone or cut. Start again.") from None


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


class TokenChain:
    """Supports len(), slices, and indexing by integers. Ids are checked as they are read."""

    def __init__(self, shards: Sequence[Shard], vocab_size: int) -> None:
        self.shards, self.vocab_size = [shard for shard in shards if shard.count], vocab_size
        self.dtype = token_dtype(vocab_size)
        self._starts = np.cumsum([0, *(shard.count for shard in self.shards)], dtype=np.int64)
        self._span = range(int(self._starts[-1]))
        self._map = lru_cache(OPEN_SHARDS)(Shard.map)

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, index: slice | np.ndarray | int) -> Any:
        if isinstance(index, slice):
            if index.step not in (None, 1):
                raise IndexError("a slice of tokens must be contiguous")
            part = copy(self)
            part._span = self._span[index]
            return part
        places = np.asarray(index, np.int64).ravel()
        if places.size and not -len(self) <= places.min() <= places.max() < len(self):
            raise IndexError(f"an index is out of bounds for {len(self)} tokens")
        places = np.where(places < 0, places + len(self), places) + self._span.start
        owners = np.searchsorted(self._starts, places, "right") - 1
        tokens = np.empty(len(places), self.dtype)
        for owner in np.unique(owners):
            owned = owners == owner
            tokens[owned] = self._read(owner, places[owned] - self._starts[owner])
        return tokens.reshape(np.shape(index))[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate([np.empty(0, self.dtype), *self.blocks()], dtype=dtype)

    def blocks(self, size: int = 2**22) -> Iterator[np.ndarray]:
        place = self._span.start
        while place < self._span.stop:
            owner = int(np.searchsorted(self._starts, place, "right")) - 1
            first = int(self._starts[owner])
            end = min(place + size, self._span.stop, int(self._starts[owner + 1]))
            yield self._read(owner, slice(place - first, end - first))
            place = end

    def _read(self, owner: int, places: slice | np.ndarray) -> np.ndarray:
        shard = self.shards[owner]
        return checked_ids(np.asarray(self._map(shard)[places]), self.vocab_size, shard.label)


def checked_ids(ids: np.ndarray, vocab_size: int, label: str) -> np.ndarray:
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise UserError(
            f"{label} holds the id {ids.min() if ids.min() < 0 else ids.max():,}, and the "
            f"tokenizer's run from 0 to {vocab_size - 1:,}. Name the one that made it in "
            "--tokenizer, give the number of ids in --vocab-size, or give --data the source text."
        )
    return ids.astype(token_dtype(vocab_size), copy=False)


Tokens: TypeAlias = np.ndarray | TokenChain


def sample(tokens: Tokens, windows: int) -> np.ndarray:
    """Evenly spaced stretches, the first and the last included; or all of a short array."""
    if len(tokens) <= windows * SAMPLE_WINDOW:
        return np.asarray(tokens)
    starts = [i * (len(tokens) - SAMPLE_WINDOW) // (windows - 1) for i in range(windows)]
    return np.concatenate([np.asarray(tokens[s : s + SAMPLE_WINDOW]) for s in starts])


def share_found_in(train: Tokens, validation: Tokens, end: int, byte_lengths: np.ndarray) -> float:
    """Of some passages of the validation text, the share that the training text also has."""
    passages = set()
    for start in range(0, len(validation), len(validation) // PASSAGES + 1):
        window = np.asarray(validation[start : start + 256])
        # Documents may come in another order, so a passage stays inside one.
        first, *whole = np.split(window, np.flatnonzero(window == end))
        passage = whole[0][1:] if whole else first
        sizes = np.cumsum(byte_lengths[passage])
        if len(passage) and sizes[-1] >= 32:  # a shorter one may recur by chance
            passages.add(passage[: np.searchsorted(sizes, 128) + 1].tobytes())
    found: set[bytes] = set()
    for start in range(0, min(len(train), SEARCHED_TOKENS) if passages else 0, 2**22):
        block = np.asarray(train[start : start + 2**22 + 256]).tobytes()
        found |= {passage for passage in passages - found if passage in block}
    return len(found) / max(len(passages), 1)


def digest(tokens: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(tokens).data).hexdigest()
