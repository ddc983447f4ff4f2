"""GELU and the linear layer after it as one, for a CPU in fp32.

torch's tanh is slow there, and `(1 + tanh(z)) / 2` is just `sigmoid(2 z)`. Backward needs that
gate twice, for GELU's slope and to make its output again, and computes it once.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..loss import Matmul, _refuse_second_derivative
from ..model import FeedForward

A = 2 * math.sqrt(2 / math.pi)  # 2 z = A x + B x^3
B = A * 0.044715
SLICE = 2**16  # numbers that go through all the passes while they are in the cache


def fused_feed_forward(layer: FeedForward, x: Tensor, matmul: Matmul = torch.mm) -> Tensor:
    if torch.is_autocast_enabled("cpu"):  # an edit may have turned that on
        return layer.layers(x)
    widen, _, narrow = layer.layers
    y = _GeluLinear.apply(widen(x).flatten(0, -2), narrow.weight, narrow.bias, matmul)
    return y.unflatten(0, x.shape[:-1])


class _GeluLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wide: Tensor, weight: Tensor, bias: Tensor, matmul: Matmul) -> Tensor:
        ctx.save_for_backward(wide, weight)  # (tokens, 4 * emb_dim), (emb_dim, 4 * emb_dim)
        ctx.matmul, after = matmul, torch.empty_like(wide)
        for x, out in _slices(wide, after):
            _gate(x, out).mul_(x)
        return matmul(after, weight.T).add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        wide, weight = ctx.saved_tensors
        grad_wide, after = ctx.matmul(grad, weight), torch.empty_like(wide)
        for x, out, grad_x in _slices(wide, after, grad_wide):
            gate = _gate(x, torch.empty_like(x))
            torch.mul(x, gate, out=out)
            # The slope is gate + (1 - gate) * out * (A + 3 B x^2).
            steepness = torch.addcmul(x.new_tensor(A), x, x, value=3 * B).mul_(out)
            grad_x.mul_(steepness.lerp_(x.new_ones(()), gate))
        return grad_wide, ctx.matmul(grad.T, after), grad.sum(0), None


def _gate(x: Tensor, out: Tensor) -> Tensor:
    return torch.addcmul(x.new_tensor(A), x, x, value=B, out=out).mul_(x).sigmoid_()


def _slices(*tensors: Tensor) -> zip:
    size = SLICE * torch.get_num_threads()
    return zip(*(tensor.view(-1).split(size) for tensor in tensors), strict=True)
