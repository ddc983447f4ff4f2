"""loss.py's sums for a CPU in fp32, with as few passes over the logits as we could find.

- A softmax first subtracts the largest logit, so that exp cannot overflow. Moderate logits need no
  such shift, and for others the target's logit almost always does as well. That one is known
  beforehand, so a tile of logits can go through exp while it is still in the cache.
- The division by the sum goes onto the small matrices, not onto the logits.
- The matmuls add straight into the gradient, which is never zeroed.

torch's matmul library, MKL, is Intel's. On Intel's processors it cuts a large matmul into tiles
better than we can, so there the whole vocabulary is one tile.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..loss import chunked_cross_entropy
from .loss_tiles import needs_gradients, scaled_gradients, without_ignored

TILE = 1024  # rows of the vocabulary
FEWEST_LOGITS = 2**23  # in a chunk, so that a small vocabulary takes many tokens at once
ENOUGH_TOKENS = 512  # in a chunk: more would take memory, and gain next to no speed
MODERATE = 30  # 2 to the power of such a logit, or of its negative, is well within fp32
LOG2_E = math.log2(math.e)  # exp2 takes half the time of exp


def fp32_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocab_size: int, one_tile: bool = False
) -> Tensor:
    hidden, targets = without_ignored(hidden, targets)
    if not needs_gradients(targets):
        return chunked_cross_entropy(hidden, weight, targets, vocab_size)
    return _Loss.apply(hidden, weight, targets, vocab_size, vocab_size if one_tile else TILE)


def chunk_tokens(tokens: int, vocab_size: int, emb_dim: int) -> int:
    """Each chunk reads the whole output layer, so a wider one pays for larger chunks.
    They are of equal size, as a short last one would multiply slowly."""
    most = max(min(2 * emb_dim, ENOUGH_TOKENS), FEWEST_LOGITS // vocab_size)
    return math.ceil(tokens / math.ceil(tokens / most))


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, vocab: int, rows: int
    ) -> Tensor:
        chunk = chunk_tokens(len(hidden), vocab, hidden.shape[1])
        is_frozen, losses = not ctx.needs_input_grad[1], []
        grad_hidden: list[Tensor] = []
        grad_weight = weight.new_empty(len(weight), 0) if is_frozen else torch.empty_like(weight)
        grad_weight[vocab:] = 0
        head, space = weight[:vocab], hidden.new_empty(vocab * chunk)
        for x, y in zip(hidden.split(chunk), targets.split(chunk), strict=True):
            odds = space[: vocab * len(x)].view(vocab, -1)  # the matmuls are fastest this way round
            x_t = (x * LOG2_E).T.contiguous()  # (emb_dim, chunk)
            target_logits = (head[y] * x_t.T).sum(1)
            shift = target_logits * (target_logits.abs().max() > MODERATE)
            sums = _fill_odds(odds, head, x_t, shift, rows)
            if not ((sums > 1e-10) & (sums < 1e20)).all():  # some target was far from the likeliest
                torch.mm(head, x_t, out=odds)
                shift, target_logits = odds.amax(0), odds.gather(0, y[None])[0]
                sums = odds.sub_(shift).exp2_().sum(0)
            losses.append(sums.log() + (shift - target_logits) / LOG2_E)
            odds.scatter_add_(0, y[None], -sums[None])  # now sums * (softmax - one_hot)
            share = 1 / (sums * len(hidden))[:, None]
            grad_x = torch.zeros_like(x if rows < vocab else x_t.T)  # whichever layout is faster
            shared_x = x * share
            tiles = odds.split(rows), head.split(rows), grad_weight[:vocab].split(rows)
            for tile, w, grad_w in zip(*tiles, strict=True):
                grad_x.addmm_(tile.T, w)
                if not is_frozen:
                    grad_w.addmm_(tile, shared_x, beta=1 if grad_hidden else 0)
            grad_hidden.append(grad_x.mul_(share))
        ctx.save_for_backward(torch.cat(grad_hidden), None if is_frozen else grad_weight)
        return torch.cat(losses).mean()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return *scaled_gradients(ctx, grad_loss), None, None, None


def _fill_odds(odds: Tensor, head: Tensor, x_t: Tensor, shift: Tensor, rows: int) -> Tensor:
    """odds = 2 ** (head @ x_t - shift). Returns each token's sum."""
    sums, is_shifted = torch.zeros_like(shift), bool(shift.any())
    # A matmul writes faster to memory that is in the cache, so many tiles share one scratch space.
    scratch = torch.empty_like(odds[:rows]) if rows < len(odds) else odds
    for w, tile in zip(head.split(rows), odds.split(rows), strict=True):
        logits = torch.mm(w, x_t, out=scratch[: len(w)])
        sums += torch.exp2(logits.sub_(shift) if is_shifted else logits, out=tile).sum(0)
    return sums
