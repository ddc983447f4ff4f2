"""A clock that counts training alone, and books everything else under its own name."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def now(device: torch.device) -> float:
    """A GPU works through its queue long after Python has moved on, so wait for it first."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.train_seconds = 0.0
        self.other_seconds: dict[str, float] = defaultdict(float)
        self._mark = now(device)

    def restart(self) -> None:
        self._mark = now(self.device)

    def lap(self) -> float:
        """Count the time since the last reading as training, and return it."""
        start, self._mark = self._mark, now(self.device)
        self.train_seconds += self._mark - start
        return self._mark - start

    def since_lap(self) -> float:
        """Makes no GPU wait."""
        return time.perf_counter() - self._mark

    @contextmanager
    def aside(self, activity: str) -> Iterator[None]:
        start = now(self.device)
        yield
        seconds = now(self.device) - start
        self.other_seconds[activity] += seconds
        self._mark += seconds
