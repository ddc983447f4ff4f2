"""loss.py's sums for a CPU, in bf16 or with oneDNN's matmuls.

Each chunk is also cut along the vocabulary, into tiles that fit the cache. The targets' entries of
`softmax - one_hot` are kept out of the matmuls, where rounding them would cost the most.
"""

from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..loss import (
    CPU_CHUNK_TOKENS,
    IGNORED,
    Matmul,
    _refuse_second_derivative,
    chunked_cross_entropy,
)

CPU_TILE = 4192  # rows of the vocabulary
BF16_CHUNK_TOKENS, BF16_TILE = 512, 2048  # adding up each chunk's gradient takes a larger share
MODERATE = 20  # e to the power of such a logit, or of its negative, is well within bf16


def tiled_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    matmul: Matmul = torch.mm,
    chunk_tokens: int | None = None,
) -> Tensor:
    hidden, targets = without_ignored(hidden, targets)
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    if dtype == torch.float16 or not (needs_gradients(targets) and weight.requires_grad):
        return chunked_cross_entropy(hidden, weight, targets, vocab_size, None, chunk_tokens)
    chunk = chunk_tokens or (BF16_CHUNK_TOKENS if dtype == torch.bfloat16 else CPU_CHUNK_TOKENS)
    with torch.autocast(device, enabled=False):  # every cast below is deliberate
        return _ChunkedLoss.apply(hidden, weight, targets, vocab_size, matmul, chunk, dtype)


def without_ignored(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The CPU's kernels count every target that they are given."""
    counts = targets != IGNORED
    is_mixed = counts.any() and not counts.all()
    return (hidden[counts], targets[counts]) if is_mixed else (hidden, targets)


def needs_gradients(targets: Tensor) -> bool:
    """The CPU's kernels always make them."""
    return torch.is_grad_enabled() and bool((targets != IGNORED).any())


def scaled_gradients(ctx: Any, factor: Tensor) -> list[Tensor | None]:
    """In place, to spare a copy of the largest gradient, unless backward may be called again."""
    _refuse_second_derivative()
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
    scale = torch.mul if keeps_graph else Tensor.mul_
    unchanged = factor == 1 and not keeps_graph
    return [g if g is None or unchanged else scale(g, factor) for g in ctx.saved_tensors]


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
        size = BF16_TILE if dtype == torch.bfloat16 else CPU_TILE
        w_tiles = [w.to(dtype) for w in weight.split(size)]  # each (tile, emb_dim)
        grad_weight = torch.zeros_like(weight)
        # The matmuls are fastest giving (emb_dim, tile): add up that way round, and turn once.
        turned = [tile.view(weight.shape[1], -1) for tile in grad_weight.split(size)]

        losses, grad_hidden = [], []
        for x, y in zip(hidden.to(dtype).split(chunk), targets.split(chunk), strict=True):
            odds = dtype == torch.bfloat16 and _odds_in_bf16(x, y, weight[y], w_tiles, vocab_size)
            loss, tiles, shares = odds or _softmax_by_tile(x, y, w_tiles, vocab_size, matmul)
            losses.append(loss)
            grad_hidden.append(_push_back(tiles, shares, x, w_tiles, turned, matmul))
        for tile in turned:
            tile.view(-1, len(tile)).copy_(tile.T.contiguous())

        # That leaves the targets' own entries of softmax - one_hot: their probability minus 1.
        loss = torch.cat(losses)
        at_target = torch.expm1(-loss)[:, None]
        grad_weight.index_add_(0, targets, at_target * hidden.to(dtype))
        from_targets = at_target * weight[targets].to(dtype)
        ctx.save_for_backward(torch.cat(grad_hidden) + from_targets, grad_weight)
        return loss.mean()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad_loss / len(ctx.saved_tensors[0])
        return *scaled_gradients(ctx, factor), *[None] * 5


def _odds_in_bf16(
    x: Tensor, y: Tensor, target_rows: Tensor, w_tiles: list[Tensor], vocab_size: int
) -> tuple[Tensor, list[Tensor], Tensor] | None:
    """What the next function returns, in two passes over the logits in place of six. bf16 has
    fp32's range, so moderate logits can go straight through exp. None if they were not moderate."""
    target_logits = (x.float() * target_rows.to(x.dtype)).sum(1)
    shift = (target_logits * (target_logits.abs().max() > MODERATE)).to(x.dtype)
    tiles, others, is_shifted = [], torch.zeros_like(target_logits), bool(shift.any())
    for start, w in zip(count(0, BF16_TILE), w_tiles, strict=False):
        logits = x @ w.T  # (chunk, tile)
        tile = (logits.sub_(shift[:, None]) if is_shifted else logits).exp_()
        rows = ((y >= start) & (y < start + len(w))).nonzero()
        tile[rows, y[rows] - start] = tile[:, max(vocab_size - start, 0) :] = 0
        others += tile.sum(1, dtype=torch.float32)
        tiles.append(tile)
    total = others + (target_logits - shift).exp()
    if not ((total > 1e-10) & (total < 1e20)).all():
        return None
    return F.softplus(others.log() + shift - target_logits), tiles, 1 / total.expand(len(tiles), -1)


def _softmax_by_tile(
    x: Tensor, y: Tensor, w_tiles: list[Tensor], vocab_size: int, matmul: Matmul
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Each token's loss, and the softmax with 0 at the targets, as `tiles[i] * shares[i]`."""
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
        logits[:, max(vocab_size - start, 0) :] = never  # padding
        peaks.append(logits.amax(1))
        softmax = torch.softmax(logits, 1, out=logits)  # of this tile alone
        tops.append(softmax.amax(1))  # the largest probability cannot underflow
        tiles.append(softmax.to(x.dtype))
        start += len(w)
    # peak - log(top) is a tile's logsumexp. Measured from the target's logit, the target has 0.
    log_odds = torch.stack(peaks) - target_logit.T - torch.stack(tops).log()  # (tiles, chunk)
    log_odds = torch.cat([log_odds, torch.zeros_like(target_logit.T)])
    return log_odds.logsumexp(0), tiles, log_odds.softmax(0)[:-1]


def _push_back(
    tiles: list, shares: Tensor, x: Tensor, w_tiles: list, grad_w_tiles: list, matmul: Matmul
) -> Tensor:
    """A linear layer's backward pass, tile by tile. Adds to grad_w_tiles, and returns x's."""
    x_t, grad_x = x.T.contiguous(), shares.new_zeros(x.shape)
    for share, w, grad_w in zip(shares, w_tiles, grad_w_tiles, strict=True):
        tile = tiles.pop(0)  # (chunk, tile). Its share goes onto the smaller matrices instead.
        grad_x.addcmul_(matmul(tile, w), share[:, None])
        grad_w += matmul((x_t * share).to(x.dtype), tile)
    return grad_x
