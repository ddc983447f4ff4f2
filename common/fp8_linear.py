"""A linear layer that multiplies in fp8 and keeps ordinary fp32 weights.

Inputs and weights use e4m3, for its extra bit of precision. Gradients use e5m2, for its range.
The native path has never run on a GPU: its shape and layout rules are tested on fake tensors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .fp8 import ScaledTensor, fp8_dtypes, widen
from .precision import Hardware

TILE = 16  # CUDA's fp8 matmul wants its inner and output widths in multiples of this


def scaled_matmul(a: ScaledTensor, b: ScaledTensor, dtype: torch.dtype, native: bool) -> Tensor:
    if not native:
        # Emulation. fp32 holds any product of two fp8 numbers exactly, and does the adding.
        product = widen(a.values) @ widen(b.values) * a.scale * b.scale
        # Compiled by torch 2.11, a Function that ends in a cast to the same dtype gets no gradient.
        return product if dtype == product.dtype else product.to(dtype)
    row_major, column_major = a.values.contiguous(), b.values.t().contiguous().t()
    return torch._scaled_mm(row_major, column_major, a.scale, b.scale, out_dtype=dtype)


class Float8Linear(nn.Module):
    def __init__(self, layer: nn.Linear, native: bool = False, fnuz: bool = False) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.native, self.fnuz = native, fnuz

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        rows = x.reshape(-1, x.shape[-1])  # (tokens, d_in)
        tokens = len(rows)
        if tokens % TILE:  # the token count is the inner width of the weight's gradient
            rows = F.pad(rows, (0, 0, 0, -tokens % TILE))
        with torch.autocast(device, enabled=False):
            y = _Float8Matmul.apply(rows, self.weight, dtype, self.native, self.fnuz)
        y = y[:tokens].view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias.to(dtype)


class _Float8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, dtype: torch.dtype, native: bool, fnuz: bool
    ) -> Tensor:
        e4m3, ctx.e5m2 = fp8_dtypes(fnuz)
        x8, w8 = ScaledTensor.quantize(x, e4m3), ScaledTensor.quantize(weight, e4m3)
        ctx.save_for_backward(x8.values, x8.scale, x8.amax, w8.values, w8.scale, w8.amax)
        ctx.native, ctx.x_dtype = native, x.dtype
        return scaled_matmul(x8, w8.t(), dtype, native)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x8, w8 = ScaledTensor(*ctx.saved_tensors[:3]), ScaledTensor(*ctx.saved_tensors[3:])
        grad8 = ScaledTensor.quantize(grad, ctx.e5m2)
        grad_x = scaled_matmul(grad8, w8, ctx.x_dtype, ctx.native)
        grad_weight = scaled_matmul(grad8.t(), x8, torch.float32, ctx.native)
        return grad_x, grad_weight, None, None, None


def convert_to_fp8(module: nn.Module, hardware: Hardware) -> None:
    """Swap each linear layer that fits the tiles. The state dict stays as it was."""
    for name, child in module.named_children():
        if not isinstance(child, nn.Linear):
            convert_to_fp8(child, hardware)
        elif child.in_features % TILE == 0 and child.out_features % TILE == 0:
            setattr(module, name, Float8Linear(child, hardware.fp8, hardware.fp8_fnuz))


def describe_fp8(model: nn.Module) -> str:
    """Read from the model itself which layers were converted."""
    converted = {n: m for n, m in model.named_modules() if isinstance(m, Float8Linear)}
    left = [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and n != "out_head"]
    kinds = ", ".join(dict.fromkeys(name.split(".", 2)[2] for name in converted)) or "none"
    text = f"{len(converted)} converted ({kinds})"
    if any(not layer.native for layer in converted.values()):
        text += ", by emulation: rounded to fp8, multiplied as fp32"
    if left:
        text += f"; {len(left)} left, as their widths are not multiples of {TILE}"
    return text + "; out_head left, as errors in the logits go straight into the loss"
