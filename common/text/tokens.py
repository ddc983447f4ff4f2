"""Many files of tokens, read as one array without loading any of them."""

import hashlib
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..support.errors import UserError, explained
from .documents import Tally
from .tokenizer import token_dtype

OPEN_SHARDS = 128  # each holds a file descriptor, and macOS allows 256
SAMPLE_WINDOW = 1024


@dataclass(frozen=True, eq=False)
class Shard:
    """One file's tokens, whether they came ready-made or are in the cache."""

    path: Path
    label: str
    count: int
    dtype: str
    offset: int = 0  # in bytes
    checksum: str = ""
    tally: Tally = field(default_factory=Tally)
    reused: bool = False

    def map(self) -> np.ndarray:
        with explained(f"The tokens of {self.label} are gone", "Start again.", OSError, ValueError):
            return np.memmap(self.path, self.dtype, "r", self.offset, (self.count,))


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
        if isinstance(index, slice) and index.step in (None, 1):
            part = copy(self)
            part._span = self._span[index]
            return part
        places = np.asarray(index, np.int64).ravel()
        if places.size and not -len(self) <= places.min() <= places.max() < len(self):
            raise IndexError(f"an index is out of bounds for {len(self)} tokens")
        places = self._span.start + places % len(self)
        owners = np.searchsorted(self._starts, places, "right") - 1
        tokens = np.empty(len(places), self.dtype)
        for owner in np.unique(owners):
            owned = owners == owner
            tokens[owned] = self._read(owner, places[owned] - self._starts[owner])
        return tokens.reshape(np.asarray(index).shape)[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        edges = np.clip(self._starts, self._span.start, self._span.stop)
        tokens, first = np.empty(len(self), dtype or self.dtype), self._span.start
        for owner in np.flatnonzero(np.diff(edges)).tolist():
            (start, stop), own = edges[owner : owner + 2], self._starts[owner]
            tokens[start - first : stop - first] = self._read(owner, slice(start - own, stop - own))
        return tokens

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


def digest(tokens: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(tokens).data).hexdigest()
