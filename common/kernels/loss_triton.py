"""loss.py's work on one chunk as a single GPU kernel, written in Triton.

Each program takes one token's row of logits. It reads the row to find its logsumexp, and then
again, from the cache, to write `softmax - one_hot` over it. No second tensor of that size is made.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..loss import chunked_cross_entropy

BLOCK, WARPS = 8192, 16  # the logits that a program holds at a time, and its groups of 32 threads


def triton_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, vocab: int) -> Tensor:
    return chunked_cross_entropy(hidden, weight, targets, vocab, per_chunk=_in_place)


def _in_place(logits: Tensor, y: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    losses, (tokens, width) = logits.new_empty(y.shape, dtype=torch.float32), logits.shape
    _one_row[(tokens,)](logits, y, losses, vocab_size, width, BLOCK, num_warps=WARPS)
    return losses, logits


@triton.jit
def _one_row(  # type: ignore[no-untyped-def]
    logits, targets, losses, vocab_size: tl.constexpr, width: tl.constexpr, block: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * width, tl.load(targets + token)
    peak, total = -float("inf"), 0.0
    for start in range(0, vocab_size, block):
        columns = start + tl.arange(0, block)
        part = tl.load(row + columns, columns < width, eviction_policy="evict_last").to(tl.float32)
        part = tl.where(columns < vocab_size, part, -float("inf"))
        higher = tl.maximum(peak, tl.max(part))  # the sum so far was measured from the old peak
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(part - higher))
        peak = higher
    tl.store(losses + token, peak - tl.load(row + target).to(tl.float32) + tl.log(total))
    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        part = tl.load(row + columns, columns < width, eviction_policy="evict_first").to(tl.float32)
        probs = tl.where(columns < vocab_size, tl.exp(part - peak) * (1 / total), 0.0)
        tl.store(row + columns, probs - (columns == target), columns < width)
