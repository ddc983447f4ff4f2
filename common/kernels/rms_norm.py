"""Qwen3's norms and RoPE for a CPU in fp32, where torch has no kernel for either."""

from typing import Any

import torch
from torch import Tensor, nn

from ..qwen3 import NORM_EPS, Qwen3Attention, rope_angles


def fused_rms_norm(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    return _RMSNorm.apply(x.reshape(-1, x.shape[-1]), norm.weight, norm.eps).view_as(x)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _inverse_rms(x, eps)  # (tokens, 1)
        ctx.save_for_backward(x, scale, weight)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, scale, weight = ctx.saved_tensors
        # LayerNorm's kernel, told that the mean was 0. It still takes off a term for the mean.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return (
            grad_x.add_((grad @ weight)[:, None] * scale, alpha=1 / len(weight)),
            grad_weight,
            None,
        )


def fused_heads(layer: Qwen3Attention, qkv: Tensor, start: int) -> tuple[Tensor, ...]:
    """Queries and keys together, with each gain folded into the cosines and sines."""
    parts = qkv.unflatten(-1, (3, layer.n_heads, -1))  # (b, n, 3, n_heads, head_dim)
    angles = rope_angles(start, qkv.shape[1], parts.shape[-1], qkv.device)[:, None, None]
    gains = torch.stack([layer.q_norm.weight, layer.k_norm.weight])[:, None]
    cos, sin = angles.cos(), angles.sin()
    tables = torch.cat([cos, cos], -1) * gains, torch.cat([sin, -sin], -1) * gains
    # Spelt out for each head, so that the passes run along whole rows.
    return _Heads.apply(parts, *(t.expand(parts[0, :, :2].shape).contiguous() for t in tables))


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        scale = _inverse_rms(parts[:, :, :2], NORM_EPS)
        pair = parts[:, :, :2] * scale  # (b, n, 2, n_heads, head_dim)
        ctx.save_for_backward(pair, scale, cos, sin)
        turned = _swap_halves(pair * sin).addcmul_(pair, cos)
        return *turned.permute(2, 0, 3, 1, 4), parts[:, :, 2].clone().transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        pair, scale, cos, sin = ctx.saved_tensors
        grad_parts = torch.stack([grad.transpose(1, 2) for grad in grads], 2)
        grad = grad_parts[:, :, :2]
        swapped = _swap_halves(grad)
        grad_cos, grad_sin = (grad * pair).sum(0), (swapped * pair).sum(0)
        grad.mul_(cos).addcmul_(swapped, sin)
        grad.addcmul_(pair, (grad * pair).mean(-1, keepdim=True), value=-1).mul_(scale)
        return grad_parts, grad_cos, grad_sin


def _swap_halves(x: Tensor) -> Tensor:
    return x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return x.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
