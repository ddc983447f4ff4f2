"""Multiply fp32 matrices with oneDNN instead of MKL.

torch's x86 builds hold both libraries and give fp32 matmuls to Intel's MKL, which does not use
AVX-512 on AMD processors. oneDNN does. The arithmetic is IEEE fp32 either way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..loss import _refuse_second_derivative

NARROW = 128  # input features


def onednn_available() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias. `b` may be a transposed view; a transposed `a` costs a copy."""
    return (_opaque_mm if torch.compiler.is_compiling() else _mm)(a, b, bias)


def _mm(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if 0 in (*a.shape, *b.shape):  # oneDNN takes no empty matrix, such as an idle expert's tokens
        return nn.functional.linear(a, b.T, bias)
    # No public function reaches this kernel. It is the one torch.compile uses for inference.
    return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")


# The compiler takes that kernel only with constant weights, so it is shown a black box instead.
_opaque_mm = torch.library.custom_op("gptspeed::onednn_mm", _mm, mutates_args=())
_opaque_mm.register_fake(lambda a, b, bias: a.new_empty(a.shape[0], b.shape[1]))


def onednn_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu"):  # an edit may have turned that on
        return nn.Linear.forward(layer, x)
    rows = _Linear.apply(x.reshape(-1, x.shape[-1]), layer.weight, layer.bias)
    return rows.view(*x.shape[:-1], len(layer.weight))


class _Linear(torch.autograd.Function):
    """The kernel has no gradient of its own, so the three matmuls of a layer are spelt out."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)  # (tokens, d_in), (d_out, d_in)
        return onednn_mm(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        x, weight = ctx.saved_tensors
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        # For a narrow layer, oneDNN's copy of grad.T would cost more than its matmul saves.
        matmul = onednn_mm if x.shape[1] > NARROW else torch.mm
        grad_weight = matmul(grad.T, x) if ctx.needs_input_grad[1] else None
        return onednn_mm(grad, weight), grad_weight, grad_bias


def packed_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A linear layer for inference. A matmul begins by copying the weight into the order in which
    its kernel reads it, which is much of the work if there are few rows. This does that once."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 128)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
