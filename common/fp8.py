"""Linear layers that multiply in fp8, and keep ordinary fp32 weights.

e4m3 spans only 2^-9 to 448, so each tensor is first stretched until its largest value sits at the
top of that range. The number that it stands for is then `values * scale`. Inputs and weights use
e4m3, for its extra bit of precision. Gradients use e5m2, for its range.

The native path is untested on AMD's cards.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .edits.stock import note_left_off, why_not_stock
from .precision import Hardware

TILE = 16  # CUDA's fp8 matmul wants its inner and output widths in multiples of this
SCALED_DTYPES = (
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float16,
)
PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def fp8_dtypes(fnuz: bool) -> tuple[torch.dtype, torch.dtype]:
    """(e4m3, e5m2). AMD's MI300 has its own variants, with no negative zero and no infinity."""
    if fnuz:
        return torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    return torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class ScaledTensor:
    values: Tensor
    scale: Tensor  # fp32 scalar
    amax: Tensor  # fp32 scalar: the largest magnitude in the source; inf or NaN if it held one

    @staticmethod
    def quantize(source: Tensor, dtype: torch.dtype) -> "ScaledTensor":
        if dtype not in SCALED_DTYPES:
            raise TypeError(f"A scaled tensor holds float8 or fp16 values, not {dtype}.")
        if source.dtype not in PLAIN_DTYPES:
            raise TypeError(f"Quantize fp32, bf16 or fp16, not {source.dtype}. Convert it first.")
        source = source.detach().float()
        amax = source.abs().max() if source.numel() else source.new_zeros(())
        top = torch.finfo(dtype).max
        # The floor keeps all-zero input from dividing by zero. A non-finite amax makes the scale
        # non-finite, and with it every product: saturation cannot hide the fault.
        scale = (amax / top).clamp(min=torch.finfo(torch.float32).tiny)
        # Clamp first: a cast that overflows gives NaN in some torch releases and 448 in others.
        return ScaledTensor((source / scale).clamp_(-top, top).to(dtype), scale, amax)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if dtype not in PLAIN_DTYPES:
            raise TypeError(f"Dequantize to fp32, bf16 or fp16, not {dtype}.")
        return (widen(self.values) * self.scale).to(dtype)

    def requantize(self, dtype: torch.dtype) -> "ScaledTensor":
        moved = ScaledTensor.quantize(widen(self.values), dtype)
        return ScaledTensor(moved.values, moved.scale * self.scale, self.amax)

    def t(self) -> "ScaledTensor":
        return ScaledTensor(self.values.t(), self.scale, self.amax)

    def __mul__(self, factor: float) -> "ScaledTensor":
        return ScaledTensor(self.values, self.scale * factor, self.amax * abs(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "ScaledTensor":
        return ScaledTensor(self.values, self.scale / divisor, self.amax / abs(divisor))


def widen(values: Tensor) -> Tensor:
    """values.float(). torch converts float8 slowly on a CPU, so look the 256 cases up instead."""
    if values.element_size() > 1 or not values.is_cpu or torch.compiler.is_compiling():
        return values.float()
    if values.ndim == 2 and not values.is_contiguous() and values.T.is_contiguous():
        return widen(values.T).T
    table = torch.arange(256, dtype=torch.uint8).view(values.dtype).float()
    return table.index_select(0, values.view(torch.uint8).flatten().int()).view(values.shape)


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
        saved = ctx.saved_tensors  # under recomputation, they can be fetched only once
        x8, w8 = ScaledTensor(*saved[:3]), ScaledTensor(*saved[3:])
        grad8 = ScaledTensor.quantize(grad, ctx.e5m2)
        grad_x = scaled_matmul(grad8, w8, ctx.x_dtype, ctx.native)
        grad_weight = scaled_matmul(grad8.t(), x8, torch.float32, ctx.native)
        return grad_x, grad_weight, None, None, None


def convert_to_fp8(module: nn.Module, hardware: Hardware) -> None:
    """Convert each stock linear layer that fits the tiles. The state dict stays as it was."""
    for layer in module.modules():
        if not isinstance(layer, nn.Linear):
            continue
        if type(layer) is not nn.Linear or why_not_stock(layer, nn.Linear, "forward"):
            note_left_off(layer, "fp8", "it was edited")
        elif layer.in_features % TILE == 0 and layer.out_features % TILE == 0:
            # The object stays the same, so whatever refers to it or was added to it is kept.
            layer.__class__ = Float8Linear  # type: ignore[assignment]
            vars(layer).update(native=hardware.fp8, fnuz=hardware.fp8_fnuz)


def describe_fp8(model: nn.Module) -> str:
    """Read from the model itself which layers were converted."""
    converted = {n: m for n, m in model.named_modules() if isinstance(m, Float8Linear)}
    left = [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and n != "out_head"]
    kinds = ", ".join(dict.fromkeys(name.split(".", 2)[2] for name in converted)) or "none"
    text = f"{len(converted)} converted ({kinds})"
    if any(not layer.native for layer in converted.values()):
        text += ", by emulation: rounded to fp8, multiplied as fp32"
    if left:
        text += (
            f"; {len(left)} left, as their widths are not multiples of {TILE} or they were edited"
        )
    return text + "; out_head left, as errors in the logits go straight into the loss"
