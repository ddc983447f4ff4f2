"""The output layer and the cross-entropy in one, a chunk of tokens at a time.

The logits, (tokens, 50257), are by far the largest tensor of a step, and the plain loss makes
four of that size. But the gradient with respect to them is simply `softmax - one_hot`. So a chunk
of logits can be turned into its gradient in place, used, and dropped before the next is made.
On a CPU each chunk is cut along the vocabulary too, into tiles that fit the cache.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Matmul = Callable[[Tensor, Tensor], Tensor]

CPU_CHUNK_TOKENS = 512  # fewer make the matmuls slow; more take memory
GPU_CHUNK_TOKENS = 4096
CPU_TILE = 2096  # rows of the vocabulary; 24 of these make 50,304


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    matmul: Matmul = torch.mm,
    chunk_tokens: int | None = None,
) -> Tensor:
    """F.cross_entropy(hidden @ weight[:vocab_size].T, targets), without the full logits.

    hidden: (tokens, emb_dim), weight: (padded vocabulary, emb_dim), targets: (tokens,)
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    chunk = chunk_tokens or (CPU_CHUNK_TOKENS if hidden.is_cpu else GPU_CHUNK_TOKENS)
    with torch.autocast(device, enabled=False):  # every cast below is deliberate
        return _ChunkedLoss.apply(hidden, weight, targets, vocab_size, matmul, chunk, dtype)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        vocab_size: int,
        matmul: Matmul,
        chunk: int,
        dtype: torch.dtype,
    ) -> Tensor:
        size = CPU_TILE if hidden.is_cpu and not torch.compiler.is_compiling() else len(weight)
        w_tiles = [w.to(dtype) for w in weight.split(size)]  # each (tile, emb_dim)
        grad_weight = torch.zeros_like(weight)
        # The matmuls below give (emb_dim, tile) fastest. Add up that way round, and turn once.
        sums = [
            grad_weight[i : i + size].view(weight.shape[1], -1) for i in range(0, len(weight), size)
        ]
        losses, grad_hidden = [], []
        for x, y in zip(hidden.to(dtype).split(chunk), targets.split(chunk), strict=True):
            loss, tiles, shares = _softmax_of_wrong_tokens(x, y, w_tiles, vocab_size, matmul)
            shrink = _fp16_headroom(x) if dtype == torch.float16 else hidden.new_ones(())
            x_t, grad_x = x.T.contiguous(), hidden.new_zeros(x.shape)
            for w, share, total in zip(w_tiles, shares, sums, strict=True):
                tile = tiles.pop(0)  # times `share`, these are the softmax: (chunk, tile)
                grad_x.addcmul_(matmul(tile, w), share[:, None] / _lift(dtype))
                scaled = (x_t * (share * shrink)).to(dtype)  # cheaper than scaling the tile
                total.addcdiv_(matmul(scaled, tile), shrink * _lift(dtype))
            losses.append(loss)
            grad_hidden.append(grad_x)
        for total in sums:
            total.view(-1, len(total)).copy_(total.T.contiguous())

        # The target's own column of softmax - one_hot is its probability minus 1.
        loss = torch.cat(losses)
        at_target = torch.expm1(-loss)[:, None]
        grad_weight.index_add_(0, targets, at_target * hidden.to(dtype))
        ctx.save_for_backward(
            torch.cat(grad_hidden) + at_target * weight[targets].to(dtype), grad_weight
        )
        return loss.mean()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad_loss / len(ctx.saved_tensors[0])  # brings in the loss scale, too
        # In place, to spare a copy of the largest gradient. A compiler arranges that itself.
        scale = torch.mul if torch.compiler.is_compiling() else Tensor.mul_
        grad_hidden, grad_weight = (scale(grad, factor) for grad in ctx.saved_tensors)
        return grad_hidden, grad_weight, None, None, None, None, None


def _softmax_of_wrong_tokens(
    x: Tensor, y: Tensor, w_tiles: list[Tensor], vocab_size: int, matmul: Matmul
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Each token's loss; each tile's own softmax, less the target; and its share of the whole."""
    wide = torch.promote_types(x.dtype, torch.float32)
    never = torch.finfo(wide).min  # a logit whose probability is 0
    target_logit = x.new_zeros((len(x), 1), dtype=wide)
    tiles, peaks, tops, start = [], [], [], 0
    for w in w_tiles:
        logits = matmul(x, w.T).to(wide)  # (chunk, tile)
        column = (y[:, None] - start).clamp(0, len(w) - 1)
        is_here, picked = column == y[:, None] - start, logits.gather(1, column)
        target_logit = picked.where(is_here, target_logit)
        logits.scatter_(1, column, picked.masked_fill(is_here, never))
        logits[:, vocab_size - start :] = never  # padding
        peaks.append(logits.amax(1))
        softmax = torch.softmax(logits, 1, out=logits)
        tops.append(softmax.amax(1))  # exp(peak) / sum(exp(logits)), which cannot underflow
        tiles.append(
            (softmax.mul_(_lift(x.dtype)) if x.dtype == torch.float16 else softmax).to(x.dtype)
        )
        start += len(w)
    # Log of each tile's probability over the target's, (tiles, chunk), and 0 for the target.
    odds = torch.stack(peaks) - target_logit.T - torch.stack(tops).log()
    odds = torch.cat([odds, torch.zeros_like(target_logit.T)])
    return odds.logsumexp(0), tiles, odds.softmax(0)[:-1]


def _lift(dtype: torch.dtype) -> float:
    """The gradients are made before the loss scaler has its say, so fp16 needs a scale of its own
    to keep probabilities near 1 / 50,257 from underflowing."""
    return 256.0 if dtype == torch.float16 else 1.0


def _fp16_headroom(x: Tensor) -> Tensor:
    """A power of two that keeps x.T @ tile within fp16: the scaler could not cure that overflow."""
    worst = _lift(x.dtype) * x.abs().sum(0, dtype=torch.float32).max()
    return (2**15 / worst).log2().floor().clamp(-14, 0).exp2()
