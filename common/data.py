"""Batches. Each is a pure function of (seed, step), so resuming needs no loader state."""

import numpy as np
import torch
from torch import Tensor

from .config import RunConfig
from .distributed import World
from .support.errors import UserError
from .text.token_cache import Corpus

Batch = tuple[Tensor, Tensor]  # inputs and targets, each (micro_batch_size, context_length)


def split_tokens(corpus: Corpus, context_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Training tokens, and the last tenth for validation, which may be under one window."""
    needed = max(-(-(context_length + 1) * 10 // 9), 11)
    if len(corpus.tokens) < needed:
        raise UserError(
            f"{corpus.label} is too short: found {len(corpus.tokens):,} tokens, and context length "
            f"{context_length:,} needs {needed:,}. Add text or lower --context-length."
        )
    boundary = len(corpus.tokens) * 9 // 10
    return corpus.tokens[:boundary], corpus.tokens[boundary:]


def count_windows(tokens: np.ndarray, context_length: int) -> int:
    return (len(tokens) - 1) // context_length


def read_windows(tokens: np.ndarray, starts: np.ndarray, length: int) -> Tensor:
    """(len(starts), length + 1): one token more, as the targets are the inputs moved by one."""
    return torch.from_numpy(tokens[starts[:, None] + np.arange(length + 1)].astype(np.int64))


class TrainingData:
    def __init__(self, corpus: Corpus, cfg: RunConfig, world: World) -> None:
        self.corpus, self.cfg, self.world = corpus, cfg, world
        self.train, self.validation = split_tokens(corpus, cfg.context_length)
        self.windows = count_windows(self.train, cfg.context_length)
        self._epoch = -1

    def micro_batches(self, step: int) -> list[Batch]:
        """This rank's slice of the step's batch, on the device, cut into forward passes."""
        cfg, share = self.cfg, self.cfg.batch_size // self.world.size
        first = (step - 1) * cfg.batch_size + self.world.rank * share
        windows = np.array([self._window(draw) for draw in range(first, first + share)])
        rows = read_windows(self.train, windows * cfg.context_length, cfg.context_length)
        pair = torch.stack([rows[:, :-1], rows[:, 1:]])  # one copy to the device, not two
        if cfg.speedups.pin_memory:  # from pinned memory, the GPU copies while the CPU goes on
            pair = pair.pin_memory()
        inputs, targets = pair.to(self.world.device, non_blocking=cfg.speedups.pin_memory)
        size = cfg.micro_batch_size
        return list(zip(inputs.split(size), targets.split(size), strict=True))

    def _window(self, draw: int) -> int:
        epoch, place = divmod(draw, self.windows)
        if epoch != self._epoch:
            # NumPy promises never to change RandomState's output, unlike Generator's.
            self._order = np.random.RandomState([self.cfg.seed, epoch]).permutation(self.windows)
            self._epoch = epoch
        return int(self._order[place])
