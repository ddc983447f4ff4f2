"""RMSNorm for a CPU, where torch has no kernel for it."""

from typing import Any

import torch
from torch import Tensor, nn

from ..loss import _refuse_second_derivative
from ..qwen3 import NORM_EPS, at_least_fp32


def fused_rms_norm(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    rows = at_least_fp32(x).reshape(-1, x.shape[-1])
    return _RMSNorm.apply(rows, norm.weight.to(rows.dtype), norm.eps or NORM_EPS).view_as(x)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = inverse_rms(x, eps)  # (tokens, 1)
        ctx.save_for_backward(x, scale, weight)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        _refuse_second_derivative()
        x, scale, weight = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        # LayerNorm's kernel, told that the mean was 0. It still takes off a term for the mean.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        grad_x.add_((grad @ weight)[:, None] * scale, alpha=1 / len(weight))
        return grad_x, grad_weight, None


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return x.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
