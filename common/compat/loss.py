"""Up to 0.4, loss.py had these helpers, and the constants of one of its kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.loss_tiles import CPU_TILE
from ..loss import _push_back_in_fp16

FP16_LIFT = 256.0


def plain_backward(
    grad_logits: Tensor, x: Tensor, w: Tensor, mm: Callable
) -> tuple[Tensor, Tensor]:
    grad_logits = grad_logits.to(x.dtype)
    return mm(grad_logits, w), mm(grad_logits.T, x)


def backward_in_fp16(
    grad_logits: Tensor, x: Tensor, w: Tensor, mm: Callable
) -> tuple[Tensor, Tensor]:
    grad_w = torch.zeros_like(w, dtype=torch.float32)
    return _push_back_in_fp16(grad_logits, x, w, grad_w, mm), grad_w
