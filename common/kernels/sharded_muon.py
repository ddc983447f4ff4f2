"""Muon needs whole matrices, and under 03 each rank holds some rows of each."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..muon import Muon, orthogonalize
from ..support.shards import shard_like, whole


def share_out_muon(optimizer: torch.optim.Optimizer) -> None:
    """Each rank orthogonalises some of the matrices whole, and all take their rows of each."""
    if isinstance(optimizer, Muon):
        optimizer.orthogonalize_each = partial(_orthogonalize_shards, optimizer.dtype)  # type: ignore[method-assign]
        optimizer.fewest_in_stack = dist.get_world_size()


def _orthogonalize_shards(dtype: torch.dtype, shards: list[Tensor]) -> list[Tensor]:
    stack = torch.stack([whole(shard) for shard in shards])
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    updates = torch.zeros_like(stack)
    if len(stack[mine]):
        updates[mine] = orthogonalize(stack[mine], dtype).to(stack.dtype)
    dist.all_reduce(updates)
    return [shard_like(update, shard) for update, shard in zip(updates, shards, strict=True)]
