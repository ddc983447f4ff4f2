"""Add up the memory of the tensors that are alive, operator by operator."""

import weakref

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class LiveTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.total, self.peak = {}, 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self.add(operator(*args, **(kwargs or {})))

    def add(self, result):
        for storage in (
            t.untyped_storage() for t in pytree.tree_leaves(result) if torch.is_tensor(t)
        ):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self.remove, id(storage))
        self.peak = max(self.peak, self.total)
        return result

    def remove(self, key):
        self.total -= self.sizes.pop(key)
