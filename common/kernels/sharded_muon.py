"""Share Muon's matmuls among the ranks. Under 02 every rank would otherwise repeat them all, and
under 03 no rank holds the whole matrices that they need."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..edits.stock import edit_fingerprint
from ..muon import Muon, orthogonalize
from ..support.shards import shard_like, whole


def share_out_muon(optimizer: torch.optim.Optimizer) -> None:
    """Each rank orthogonalises some of the matrices, and sends its results to the others."""
    if isinstance(optimizer, Muon) and dist.is_initialized():
        own = optimizer.orthogonalize_each
        shared = partial(_orthogonalize_a_share, optimizer.dtype)
        # An edited method may need all the matrices, so then every rank runs it on all of them.
        chosen = partial(_orthogonalize_all, own) if edit_fingerprint(own) else shared
        vars(optimizer)["orthogonalize_each"] = chosen
        optimizer.fewest_in_stack = dist.get_world_size()


def _orthogonalize_all(own: Callable, matrices: list[Tensor]) -> list[Tensor]:
    results = own([whole(matrix) for matrix in matrices])
    return [shard_like(result, like) for result, like in zip(results, matrices, strict=True)]


def _orthogonalize_a_share(dtype: torch.dtype, matrices: list[Tensor]) -> list[Tensor]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mine = [whole(matrix) for matrix in matrices][rank::ranks]
    # Every rank must send equally many, so one that has fewer pads them with zeros.
    shape = -(-len(matrices) // ranks), *matrices[0].shape
    results = torch.zeros(shape, dtype=dtype, device=matrices[0].device)
    if mine:
        results[: len(mine)] = orthogonalize(torch.stack(mine), dtype)
    by_rank = [torch.empty_like(results) for _ in range(ranks)]
    dist.all_gather(by_rank, results)
    return [shard_like(by_rank[i % ranks][i // ranks], m) for i, m in enumerate(matrices)]
