"""lora.py's layer with fewer trips to memory. The thin matmuls add straight into the large one's
result, in forward and in backward, so no second tensor of that size is made."""

from typing import Any

import torch
from torch import Tensor

from ..lora import LoRALinear
from ..loss import Matmul, _refuse_second_derivative


def fused_lora(layer: LoRALinear, x: Tensor, matmul: Matmul = torch.mm) -> Tensor:
    if layer.weight.requires_grad:  # an edit has thawed it
        return LoRALinear.forward(layer, x)
    rows = x.flatten(0, -2)
    factors: list[Tensor] = [layer.weight, layer.lora_a, layer.lora_b]
    if torch.is_autocast_enabled("cpu"):
        dtype, matmul = torch.get_autocast_dtype("cpu"), torch.mm
        rows, *factors = (tensor.to(dtype) for tensor in (rows, *factors))
    y = _LoRA.apply(rows, *factors, matmul)
    return (y if layer.bias is None else y + layer.bias.to(y.dtype)).unflatten(0, x.shape[:-1])


class _LoRA(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, a: Tensor, b: Tensor, mm: Matmul) -> Tensor:
        thin = x @ a.T  # (tokens, rank)
        ctx.save_for_backward(x, thin, weight, a, b)
        ctx.mm = mm
        return mm(x, weight.T).addmm_(thin, b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        x, thin, weight, a, b = ctx.saved_tensors
        grad_thin = grad @ b
        grad_x = ctx.mm(grad, weight).addmm_(grad_thin, a) if ctx.needs_input_grad[0] else None
        return grad_x, None, grad_thin.T @ x, grad.T @ thin, None
