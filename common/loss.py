"""The output layer and the cross-entropy in one, a chunk of tokens at a time.

The logits, (tokens, 50257), are by far the largest tensor of a step, and the plain loss and its
gradient make four of that size. But a token's loss is `logsumexp(logits) - logits[target]`, whose
gradient is simply `softmax(logits) - one_hot(target)`. So each chunk of logits can be turned into
its gradient at once, pushed back through the output layer, and dropped before the next is made.

This file needs only torch, so you can copy it. kernels/ has tuned forms of the same sums.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Matmul = Callable[[Tensor, Tensor], Tensor]

IGNORED = -100  # a target that does not count, as in F.cross_entropy
CPU_CHUNK_TOKENS = 256  # fewer make the matmuls slow; more take memory
GPU_CHUNK_TOKENS = 8192


def _loss_and_gradient(logits: Tensor, y: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Each token's loss, (chunk, 1), and `softmax - one_hot`, which is as large as the logits.

    The time goes into reading and writing tensors of that size, so bf16 logits are never widened.
    """
    wide = torch.promote_types(logits.dtype, torch.float32)
    logits[:, vocab_size:] = -torch.inf  # spare rows get a probability of 0
    probs = logits.softmax(1, dtype=wide if logits.dtype == torch.float16 else None)
    # Rounded to bf16, the probabilities no longer add up to exactly 1.
    total = 1 if probs.dtype == wide else probs.sum(1, keepdim=True, dtype=wide)
    # The target's probability may be too small to store. The likeliest token's never is.
    peak, likeliest = logits.max(1, keepdim=True)
    logsumexp_above_peak = (total / probs.gather(1, likeliest)).log()
    losses = peak.to(wide) - logits.gather(1, y) + logsumexp_above_peak
    return losses, probs.scatter_(1, y, (probs.gather(1, y) - total).to(probs.dtype))


def chunked_cross_entropy(
    hidden: Tensor,  # (tokens, emb_dim)
    weight: Tensor,  # (vocab_size or more, emb_dim)
    targets: Tensor,  # (tokens,)
    vocab_size: int | None = None,
    matmul: Matmul | None = None,  # to use in place of torch.mm
    chunk_tokens: int | None = None,
    per_chunk: Callable = _loss_and_gradient,  # or a compiled form of it
) -> Tensor:
    """F.cross_entropy(hidden @ weight[:vocab_size].T, targets), without the full logits."""
    device = hidden.device.type
    chunk = chunk_tokens or (CPU_CHUNK_TOKENS if hidden.is_cpu else GPU_CHUNK_TOKENS)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):  # we choose every cast ourselves from here on
        options = vocab_size or len(weight), chunk, dtype, torch.is_grad_enabled()
        return ChunkedLoss.apply(hidden, weight, targets, *options, matmul or torch.mm, per_chunk)


class ChunkedLoss(torch.autograd.Function):
    """forward does all the work, the gradients included. backward only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, *options: Any) -> Tensor:
        vocab_size, chunk, dtype, training, mm = options[:5]
        per_chunk = options[5] if options[5:] else _loss_and_gradient
        counts = (targets != IGNORED)[:, None]  # multiplying by this removes the ignored tokens
        xs, w, ys = hidden.to(dtype) * counts, weight.to(dtype), targets[:, None] * counts
        learns = training and ctx.needs_input_grad[1]  # under LoRA, the output layer is frozen
        losses, grad_hidden, grad_weight = [], [], torch.zeros_like(weight) if learns else None
        for x, y in zip(xs.split(chunk), ys.split(chunk), strict=True):
            loss, grad_logits = per_chunk(mm(x, w.T), y, vocab_size)
            losses.append(loss)
            if training:
                push_back = _push_back_in_fp16 if dtype == torch.float16 else _push_back
                grad_hidden.append(push_back(grad_logits, x, w, grad_weight, mm))
            del grad_logits  # before the next chunk's logits are made
        if training:
            ctx.save_for_backward(torch.cat(grad_hidden), grad_weight, counts)
        return (torch.cat(losses) * counts).sum() / counts.sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        grad_hidden, grad_weight, counts = ctx.saved_tensors
        factor = grad_loss / counts.sum().clamp(min=1)  # the chain rule, and the mean
        grad_weight = None if grad_weight is None else grad_weight * factor
        return grad_hidden * (counts * factor), grad_weight, *[None] * 7


def _push_back(grad: Tensor, x: Tensor, w: Tensor, grad_w: Tensor | None, mm: Matmul) -> Tensor:
    """Any linear layer's backward pass. It adds to the weights' gradient, and returns x's."""
    if grad_w is not None:
        grad_w += mm(grad.T, x)
    return mm(grad, w)


def _push_back_in_fp16(
    grad: Tensor, x: Tensor, w: Tensor, grad_w: Tensor | None, mm: Matmul
) -> Tensor:
    """The same two matmuls, scaled so that they stay within fp16's short range.

    A rare token's probability can be 1e-10, which fp16 rounds to zero. The loss scaler cannot
    help, because these gradients are made in forward. So we stretch each token's column until its
    largest entry is 1, and undo that afterwards. An inf or a NaN passes through to the scaler.
    """
    sizes = _largest(grad, dim=0)[:, None]  # (rows of weight, 1)
    stretched = _in_fp16(grad, 1 / sizes.T)
    if grad_w is not None:
        x_size = _largest(x)  # With entries of at most 1, no sum over a chunk can overflow.
        grad_w.addcmul_(mm(stretched.T, _in_fp16(x, 1 / x_size)), sizes * x_size)
    w_size = _largest(w) / 2**14  # A row of `grad` adds up to at most 2, so this is safe too.
    return mm(stretched, _in_fp16(w, sizes / w_size)) * w_size.view(1)


def _largest(values: Tensor, dim: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(values, torch.inf, dim).float().clamp(min=1e-30)


def _in_fp16(values: Tensor, factor: Tensor) -> Tensor:
    """Multiply in fp32 and round, in one pass over memory."""
    return torch.mul(
        values, torch.atleast_1d(factor), out=torch.empty_like(values, dtype=torch.half)
    )


def _refuse_second_derivative() -> None:
    """A backward pass that is written by hand cannot itself be differentiated."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True needs a second derivative, which the chunked loss and the tuned "
            "kernels do not have. Use --no-chunked-loss --no-tuned-kernels --no-fused-attention."
        )


if __name__.endswith("common.loss"):  # a copy of this file has no earlier releases to serve
    from .support.old_names import old_names

    __getattr__ = old_names("loss")
