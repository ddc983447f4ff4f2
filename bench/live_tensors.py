"""Add up the memory of the tensors that are alive, operator by operator."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.total = self.peak = 0
        self.history: list[int] = []

    def __torch_dispatch__(
        self, operator: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return self.add(operator(*args, **(kwargs or {})))

    def add(self, result: Any) -> Any:
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self._remove, id(storage))
        self.peak = max(self.peak, self.total)
        self.history.append(self.total)
        return result

    def _remove(self, key: int) -> None:
        self.total -= self.sizes.pop(key)
