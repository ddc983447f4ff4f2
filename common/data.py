"""Batches. Each is a pure function of (seed, step), so resuming needs no loader state, and each
rank can find its own slice without asking the others."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .config import RunConfig
from .distributed import World
from .loss import IGNORED
from .support.old_names import old_names
from .text.dataset import Dataset, Tokens

Batch = tuple[Tensor, Tensor]  # inputs and targets, each (micro_batch_size, context_length)


def with_divisors(micro_batches: list[Batch], world: World) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each micro-batch, with the number by which to divide its mean loss.

    A step's loss is the sum over its counted tokens, divided by their number. If all tokens count,
    each divisor is just the number of micro-batches. If some targets are masked with -100, a
    micro-batch with fewer counted tokens must weigh less, on whichever rank it is.
    """
    counts = torch.stack([(targets != IGNORED).sum() for _, targets in micro_batches])  # (passes,)
    in_the_step = world.sum_on_device(counts.sum()).clamp(min=1)
    divisors = in_the_step / (counts * world.size)  # DDP and FSDP divide by world.size themselves
    # A micro-batch with no counted token would have a mean of 0 / 0. Give it dummy targets and an
    # infinite divisor, so that it adds zero.
    return [
        (inputs, targets * (count > 0), divisor)
        for (inputs, targets), count, divisor in zip(micro_batches, counts, divisors, strict=True)
    ]


def count_windows(tokens: Tokens, context_length: int) -> int:
    return (len(tokens) - 1) // context_length


def read_windows(tokens: Tokens, starts: np.ndarray, length: int) -> Tensor:
    """(len(starts), length + 1): one token more, as the targets are the inputs moved by one."""
    return torch.from_numpy(tokens[starts[:, None] + np.arange(length + 1)].astype(np.int64))


class TrainingData:
    """Cuts the text into windows, and goes through them in a new order in each epoch."""

    def __init__(
        self, corpus: Any = None, cfg: Any = None, world: Any = None, dataset: Any = None
    ) -> None:
        """Give a Dataset, a RunConfig and a World. The other forms are for earlier releases."""
        if not (isinstance(corpus, Dataset) and isinstance(cfg, RunConfig)):
            corpus, cfg = __getattr__("from_first_release")(corpus or dataset, cfg)
        self.dataset: Dataset = corpus
        self.cfg: RunConfig = cfg
        self.world: World = world
        self.micro_batch_size = self.cfg.micro_batch_size  # a script lowers it if memory runs out
        dataset = self.dataset
        self.corpus, self.train, self.validation = dataset.corpus, dataset.train, dataset.validation
        self.windows = dataset.sequences(cfg.context_length)
        self._epoch = -1

    def micro_batches(self, step: int) -> list[Batch]:
        """This rank's slice of the step's batch, on the device, cut into forward passes."""
        cfg, share = self.cfg, self.cfg.batch_size // self.world.size
        # The run's sequences are numbered from 0. Each step takes the next batch_size of them.
        first = (step - 1) * cfg.batch_size + self.world.rank * share
        starts = np.array([self._start(draw) for draw in range(first, first + share)])
        rows = read_windows(self.train, starts, cfg.context_length)  # (share, context_length + 1)
        inputs, targets = self._on_device(torch.stack([rows[:, :-1], rows[:, 1:]]))
        size = self.micro_batch_size
        return list(zip(inputs.split(size), targets.split(size), strict=True))

    def largest_pass(self) -> Batch:
        """The micro-batch that needs the most memory. Here all are alike."""
        return self.micro_batches(1)[0]

    def tokens_up_to(self, step: int) -> int:
        """The number of tokens that all ranks together have trained on after this step."""
        return step * self.cfg.batch_size * self.cfg.context_length

    def _on_device(self, pair: Tensor) -> Batch:
        """Inputs and targets travel as one tensor, since each copy has a fixed cost."""
        pinned = self.cfg.speedups.pin_memory  # lets the GPU copy while Python goes on
        pair = pair.pin_memory() if pinned else pair
        inputs, targets = pair.to(self.world.device, non_blocking=pinned)
        return inputs, targets

    def _start(self, draw: int) -> int:
        """Where in the text the run's sequence number `draw` begins."""
        epoch, place = divmod(draw, self.windows)
        if epoch != self._epoch:
            self._begin_epoch(epoch)
        if self.cfg.computed_order:
            window = (place * self._stride + self._first) % self.windows
        else:
            window = int(self._order[place])
        length = self.cfg.context_length
        return min(window * length + self._offset, len(self.train) - length - 1)

    def _begin_epoch(self, epoch: int) -> None:
        # NumPy promises never to change RandomState's output, unlike Generator's.
        random, self._epoch = np.random.RandomState([self.cfg.seed, epoch]), epoch
        if self.cfg.computed_order:
            # There are too many windows to shuffle a list of them. So step through them by a long
            # stride. If it shares no factor with their number, it reaches each one exactly once.
            self._first = int(random.uniform() * self.windows)
            self._stride = int(random.uniform(0.3, 0.7) * self.windows)
            while math.gcd(self._stride, self.windows) != 1:
                self._stride += 1
        else:
            self._order = random.permutation(self.windows)
        # With a new offset, the model meets the same text in new windows: harder to memorise.
        self._offset = random.randint(self.cfg.context_length) if self.cfg.shift_windows else 0


__getattr__ = old_names("data")
