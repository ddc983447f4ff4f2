"""RoPE in two tuned forms: from a table for the compiler, and fused with QK-norm for a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from ..edits.stock import replace_method
from ..loss import _refuse_second_derivative
from ..qwen3 import NORM_EPS, Qwen3Attention, at_least_fp32, rope_angles
from .rms_norm import inverse_rms

MOST_POSITIONS = 16_384  # an open model may allow 131,072, and each layer has a table


def use_rope_table(model: nn.Module) -> None:
    """Left alone, torch.compile computes each cosine again for every head of every sequence, which
    took a quarter of the GPU's time in a step of a 117M model on an H200."""
    for layer in (layer for layer in model.modules() if isinstance(layer, Qwen3Attention)):
        cfg, device = layer.cfg, next(layer.parameters()).device
        angles = rope_angles(0, min(cfg.context_length, MOST_POSITIONS), cfg.head_size, device, cfg)
        layer.register_buffer("rope", torch.stack([angles.cos(), angles.sin()]), persistent=False)
    replace_method(model, Qwen3Attention, "heads", heads_from_table, "rope_table")


def heads_from_table(layer: Qwen3Attention, qkv: Tensor, start: int) -> tuple[Tensor, ...]:
    cos, sin = layer.get_buffer("rope")[:, start : start + qkv.shape[1]]  # each (n, head_dim / 2)
    if len(cos) < qkv.shape[1]:  # the table is too short
        return Qwen3Attention.heads(layer, qkv, start)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(qkv.dtype)

    cfg = layer.cfg
    parts = qkv.unflatten(-1, (-1, cfg.head_size)).split([cfg.n_heads, *[cfg.kv_heads] * 2], dim=2)
    queries, keys, values = (part.transpose(1, 2) for part in parts)
    return rotate(layer.q_norm(queries)), rotate(layer.k_norm(keys)), values


def fused_heads(layer: Qwen3Attention, qkv: Tensor, start: int) -> tuple[Tensor, ...]:
    """Queries and keys together, with each gain folded into the cosines and sines."""
    cfg, n = layer.cfg, qkv.shape[1]
    counts = cfg.n_heads, cfg.kv_heads
    angles = rope_angles(start, n, cfg.head_size, qkv.device, cfg)[:, None]
    cos, sin = angles.cos(), angles.sin()
    tables, eps = (torch.cat([cos, cos], -1), torch.cat([sin, -sin], -1)), None
    if isinstance(layer.q_norm, nn.RMSNorm):
        norms, eps = (layer.q_norm, layer.k_norm), layer.q_norm.eps or NORM_EPS
        q_gain, k_gain = (norm.get_parameter("weight") for norm in norms)
        gains = torch.cat([q_gain.expand(cfg.n_heads, -1), k_gain.expand(cfg.kv_heads, -1)])
        tables = tables[0] * gains, tables[1] * gains  # (n, heads of queries and keys, head_dim)
    return _Heads.apply(qkv.unflatten(-1, (-1, cfg.head_size)), *tables, counts, eps)


class _Heads(torch.autograd.Function):
    """`eps` is None for a model without QK-norm."""

    @staticmethod
    def forward(
        ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, counts: tuple, eps: float | None
    ) -> tuple[Tensor, ...]:
        pair, values = heads.split([sum(counts), counts[1]], 2)  # (b, n, heads, head_dim)
        pair = at_least_fp32(pair)
        scale = None if eps is None else inverse_rms(pair, eps)
        pair = pair if scale is None else pair * scale
        ctx.save_for_backward(None if scale is None else pair, scale, cos, sin)
        turned = _swap_halves(pair * sin).addcmul_(pair, cos).to(heads.dtype)
        return tuple(part.transpose(1, 2) for part in (*turned.split(counts, 2), values.clone()))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        pair, scale, cos, sin = ctx.saved_tensors
        grad_heads = at_least_fp32(torch.cat([grad.transpose(1, 2) for grad in grads], 2))
        grad = grad_heads[:, :, : -grads[2].shape[1]]
        swapped, grad_cos, grad_sin = _swap_halves(grad), None, None
        if ctx.needs_input_grad[1]:
            grad_cos, grad_sin = (grad * pair).sum(0), (swapped * pair).sum(0)
        grad.mul_(cos).addcmul_(swapped, sin)
        if scale is not None:
            grad.addcmul_(pair, (grad * pair).mean(-1, keepdim=True), value=-1).mul_(scale)
        return grad_heads, grad_cos, grad_sin, None, None


def _swap_halves(x: Tensor) -> Tensor:
    return x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
