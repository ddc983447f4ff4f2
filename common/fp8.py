"""A tensor kept as few-bit values and one fp32 scale.

e4m3 spans only 2^-9 to 448, so each tensor is first stretched until its largest value sits at
the top of that range. The number that the tensor stands for is `values * scale`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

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
