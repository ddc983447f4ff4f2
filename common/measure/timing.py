"""A clock that counts training alone, and books everything else under its own name."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


def now(device: torch.device) -> float:
    """A GPU works through its queue long after Python has moved on, so wait for it first."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def timed(work: Callable, device: torch.device, repeats: int = 1) -> float:
    """The seconds of one call."""
    start = now(device)
    for _ in range(repeats):
        work()
    return (now(device) - start) / repeats


def in_turns(
    old: Callable, new: Callable, device: torch.device, seconds: float
) -> list[tuple[float, float]]:
    """The seconds of a call of each, in 3 to 8 pairs of turns. They swap places in each pair."""
    old(), new()  # the first call of a kernel is slow
    repeats = min(int(0.01 / timed(old, device)) + 1, 20)  # so that a GPU's queue fills
    pairs: list[tuple[float, float]] = []
    start = now(device)
    while len(pairs) < 8:
        allowed = 3 * seconds if len(pairs) < 5 else seconds  # five let an odd one be left out
        if len(pairs) >= 3 and now(device) > start + allowed:
            break
        order = (old, new) if len(pairs) % 2 else (new, old)
        took = {work: timed(work, device, repeats) for work in order}
        pairs.append((took[old], took[new]))
    return pairs


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.train_seconds = 0.0
        self.other_seconds: dict[str, float] = defaultdict(float)
        self.laps: deque[tuple[int, float]] = deque(maxlen=100)  # the latest (tokens, seconds)
        self._mark = now(device)

    @property
    def recent_rate(self) -> float:
        return sum(tokens for tokens, _ in self.laps) / sum(seconds for _, seconds in self.laps)

    def restart(self) -> None:
        self._mark = now(self.device)

    def lap(self, tokens: int) -> None:
        """Count the time since the last lap as training."""
        start, self._mark = self._mark, now(self.device)
        self.train_seconds += self._mark - start
        self.laps.append((tokens, self._mark - start))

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
