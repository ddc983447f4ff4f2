"""Attention for a CPU, whose fused kernel has no dropout, and is slow in bf16 except on Intel's.

It borrows that kernel's ideas: take a block of queries at a time, skip the keys that are all in its
future, and in backward compute the scores again rather than keep them.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..loss import _refuse_second_derivative
from ..model import MultiHeadAttention, future_mask
from .dropout import draw_mask

BLOCK = 128  # queries


def blockwise_attend(
    layer: MultiHeadAttention, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    from_a_cache = not queries.shape == keys.shape == values.shape
    casts = torch.is_autocast_enabled("cpu") and queries.dtype != torch.bfloat16  # as an edit might
    if from_a_cache or casts:
        return type(layer).attend(layer, queries, keys, values)
    rate = layer.dropout.p if layer.dropout.training else 0.0
    q, k, v = (part.flatten(0, 1) for part in (queries, keys, values))  # (b * n_heads, n, head_dim)
    return _Attention.apply(q / math.sqrt(q.shape[-1]), k, v, rate).view_as(queries)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        heads, n, _ = q.shape
        keep, ctx.factor = draw_mask((heads, n, n), rate, q.device) if rate else (None, 1.0)
        context, masks = v.new_empty(v.shape), []
        for rows, weights in _weights(q, k):
            if keep is not None:
                masks.append(keep[:, rows, : rows.stop].clone())
                weights.mul_(masks[-1])
            context[:, rows] = weights @ v[:, : rows.stop]
        ctx.save_for_backward(q, k, v, *masks)
        return context.mul_(ctx.factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        q, k, v, *masks = ctx.saved_tensors
        grad = grad * ctx.factor
        grad_q, grad_k, grad_v = (part.new_zeros(part.shape) for part in (q, k, v))
        for rows, weights in _weights(q, k):
            seen = slice(rows.stop)
            kept = weights * masks[rows.start // BLOCK] if masks else weights
            grad_v[:, seen] += kept.mT @ grad[:, rows]
            grad_scores = (grad[:, rows] @ v[:, seen].mT).mul_(kept)
            grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)  # softmax's
            grad_q[:, rows] = grad_scores @ k[:, seen]
            grad_k[:, seen] += grad_scores.mT @ q[:, rows]
        return grad_q, grad_k, grad_v, None


def _weights(q: Tensor, k: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each block's rows, and its softmax over the keys so far: (heads, block, rows.stop)."""
    ahead = q.new_zeros(BLOCK, BLOCK).masked_fill_(future_mask(BLOCK, q.device), -math.inf)
    for start in range(0, q.shape[1], BLOCK):
        rows = slice(start, min(start + BLOCK, q.shape[1]))
        scores, size = q[:, rows] @ k[:, : rows.stop].mT, rows.stop - start
        scores[:, :, rows] += ahead[:size, :size]
        yield rows, torch.softmax(scores, -1, out=scores)
