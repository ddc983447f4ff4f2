"""Batches of instructions. As in data.py, each is a pure function of (seed, step).

Two things differ from plain text. Only the answers are learnt, so all other targets are -100. And
records differ in length, so a batch is padded to its longest. Padding is wasted work, so a batch
is made of records of about the same length. It goes on the right, where no real token looks, so
attention needs no extra mask.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .config import RunConfig
from .data import Batch, TrainingData
from .distributed import World
from .loss import IGNORED
from .text.chat.dataset import InstructionSet, Record
from .text.dataset import Dataset

BATCHES_PER_BUCKET = 32  # With more, a record would meet the same others in every epoch.
SORTED_TOGETHER = BATCHES_PER_BUCKET  # its name up to release 0.4
MOST_LENGTHS = 6  # A GPU, like the compiler, prepares itself anew for each shape that it meets.


def padded(records: Sequence[Record], length: int = 0) -> Tensor:
    """Inputs and targets, together (2, len(records), the longest record or `length`)."""
    pair = np.zeros((2, len(records), max(length, *map(len, records))), np.int64)
    pair[1] = IGNORED
    for row, record in enumerate(records):
        tokens, n = record.tokens.astype(np.int64), len(record)
        pair[:, row, :n] = tokens[:-1], np.where(record.learnt[1:], tokens[1:], IGNORED)
    return torch.from_numpy(pair)


def _few_lengths(lengths: np.ndarray) -> list[int]:
    """The lengths to pad to. Start from all, and keep dropping the one that saves least padding."""
    kept, records = np.unique(-(-lengths // 8) * 8, return_counts=True)  # tensor cores like eights
    while len(kept) > MOST_LENGTHS:
        cheapest = (records[:-1] * np.diff(kept)).argmin()
        records[cheapest + 1] += records[cheapest]
        kept, records = np.delete(kept, cheapest), np.delete(records, cheapest)
    return kept.tolist()


class InstructionData(TrainingData):
    """An epoch holds each record once, so its last batch may be short."""

    def __init__(self, dataset: InstructionSet, cfg: RunConfig, world: World) -> None:
        super().__init__(dataset, cfg, world)
        self._lengths = np.array([len(record) for record in self.train])
        self._steps_per_epoch = math.ceil(len(self.train) / cfg.batch_size)
        any_shape_will_do = world.device.type == "cpu" and not cfg.speedups.compile
        self._padded_lengths = [] if any_shape_will_do else _few_lengths(self._lengths)

    def micro_batches(self, step: int) -> list[Batch]:
        records = [self.train[number] for number in self._batch(step)]
        # Every rank must make the same passes. So fill a short batch with rows that do not count.
        filler = Record(records[0].tokens[:2], np.zeros(2, bool), [])
        records += [filler] * (self.cfg.batch_size - len(records))
        mine, size = records[self.world.rank :: self.world.size], self.micro_batch_size
        return [self._one_pass(mine[first : first + size]) for first in range(0, len(mine), size)]

    def largest_pass(self) -> Batch:
        return self._one_pass([self.train[self._lengths.argmax()]] * self.micro_batch_size)

    def tokens_up_to(self, step: int) -> int:
        """Padding is not counted."""
        epochs, place = divmod(step - 1, self._steps_per_epoch)
        if step:
            self._batch(step)  # lays out its epoch
        return int(epochs * self._lengths.sum() + self._tokens_so_far[place]) if step else 0

    def _one_pass(self, records: list[Record]) -> Batch:
        longest = max(map(len, records))
        length = next((length for length in self._padded_lengths if length >= longest), longest)
        return self._on_device(padded(records, min(length, self.cfg.context_length)))

    def _batch(self, step: int) -> np.ndarray:
        epoch, place = divmod(step - 1, self._steps_per_epoch)
        if epoch != self._epoch:
            self._begin_epoch(epoch)
        return self._batches[place]

    def _begin_epoch(self, epoch: int) -> None:
        """Shuffle the records, sort each bucket of them by length, and shuffle the batches."""
        random, self._epoch = np.random.RandomState([self.cfg.seed, epoch]), epoch
        order, size = random.permutation(len(self.train)), self.cfg.batch_size
        bucket = np.arange(len(order)) // (BATCHES_PER_BUCKET * size)
        order = order[np.lexsort((self._lengths[order], bucket))]
        firsts = size * random.permutation(self._steps_per_epoch)
        self._batches = [order[first : first + size] for first in firsts]
        self._tokens_so_far = np.cumsum([self._lengths[batch].sum() for batch in self._batches])


def training_data(dataset: Dataset, cfg: RunConfig, world: World) -> TrainingData:
    if isinstance(dataset, InstructionSet):
        return InstructionData(dataset, cfg, world)
    return TrainingData(dataset, cfg, world)
