"""The output layer and the cross-entropy in one, a chunk of tokens at a time.

The logits, (tokens, 50257), are by far the largest tensor of a step, and the plain loss makes
four of that size. But the gradient with respect to them is simply `softmax - one_hot`. So a chunk
of logits can be turned into its gradient in place, used and dropped before the next is made.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Matmul = Callable[[Tensor, Tensor], Tensor]

CPU_CHUNK_ROWS = 512  # fewer rows make the matmuls slow; more only take memory
GPU_CHUNK_ROWS = 4096
CACHE_NUMBERS = 2**20  # a CPU makes its passes over this many logits while they are in its cache


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    matmul: Matmul = torch.mm,
    chunk_rows: int | None = None,
) -> Tensor:
    """F.cross_entropy(hidden @ weight[:vocab_size].T, targets), without the full logits.

    hidden: (tokens, emb_dim), weight: (padded vocabulary, emb_dim), targets: (tokens,)
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    rows = chunk_rows or (CPU_CHUNK_ROWS if hidden.is_cpu else GPU_CHUNK_ROWS)
    with torch.autocast(device, enabled=False):  # every cast below is deliberate
        return _ChunkedLoss.apply(hidden, weight, targets, vocab_size, matmul, rows, dtype)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        vocab_size: int,
        matmul: Matmul,
        rows: int,
        dtype: torch.dtype,
    ) -> Tensor:
        w = weight.to(dtype)
        # These gradients are made before the loss scaler has its say, so fp16 needs its own lift
        # to keep probabilities near 1 / 50,257 from underflowing.
        lift = 256.0 if dtype == torch.float16 else 1.0
        losses, grad_hidden, grad_weight = [], [], None
        for x, y in zip(hidden.to(dtype).split(rows), targets.split(rows), strict=True):
            logits = matmul(x, w.T)  # (rows, padded vocabulary)
            logits[:, vocab_size:] = -math.inf  # padding gets probability 0, and so no gradient
            block = max(CACHE_NUMBERS // len(w), 1) if _is_eager_cpu(x) else rows
            for start in range(0, len(x), block):
                part = slice(start, start + block)
                losses.append(_turn_into_gradient(logits[part], y[part], lift))
            grad_hidden.append(matmul(logits, w).to(hidden.dtype))
            share = _weight_gradient(x, logits, matmul, lift)  # (emb_dim, padded vocabulary)
            grad_weight = share.to(weight.dtype) if grad_weight is None else grad_weight.add_(share)
            del logits, share  # or they would live on beside the next chunk's
        ctx.save_for_backward(torch.cat(grad_hidden), grad_weight)
        ctx.divisor = len(targets) * lift
        return torch.cat(losses).mean()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        factor = grad_loss / ctx.divisor  # brings in the loss scale and the accumulation share
        grad_weight = grad_weight.T.clone(memory_format=torch.contiguous_format).mul_(factor)
        return grad_hidden * factor, grad_weight, None, None, None, None, None


def _turn_into_gradient(logits: Tensor, targets: Tensor, lift: float) -> Tensor:
    """Return each row's loss, and overwrite the logits with (softmax - one_hot) * lift."""
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))  # no copy if already fp32
    targets = targets[:, None]
    behind_best = z.amax(1, keepdim=True) - z.gather(1, targets)  # (rows, 1)
    torch.softmax(z, 1, out=z)
    # The target's probability may underflow to 0. The best one cannot, so measure from there.
    losses = behind_best - z.amax(1, keepdim=True).log()
    z.scatter_(1, targets, z.gather(1, targets) - 1)
    logits.copy_(z if lift == 1 else z.mul_(lift))
    return losses


def _weight_gradient(x: Tensor, grad_logits: Tensor, matmul: Matmul, lift: float) -> Tensor:
    if x.dtype != torch.float16:
        return matmul(x.T, grad_logits)
    # The scaler could not cure an overflow here, so shrink x until the worst case fits fp16.
    worst = lift * x.abs().sum(0, dtype=torch.float32).max()
    shrink = (2**15 / worst).log2().floor().clamp(-14, 0).exp2()
    return matmul((x * shrink).T, grad_logits).float().div_(shrink)


def _is_eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()  # a compiler fuses the passes itself
