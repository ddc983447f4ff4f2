"""A CPU draws random numbers one at a time, so cut each 64-bit draw into four of 16 bits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def draw_mask(shape: Sequence[int], rate: float, device: torch.device) -> tuple[Tensor, float]:
    """1 where a value stays, as uint8, and the factor that keeps the mean as it was."""
    kept = min(max(round((1 - rate) * 2**16), 1), 2**16 - 1)  # out of 65,536
    count = math.prod(shape)
    draws = torch.randint(-(2**63), 2**63 - 1, ((count + 3) // 4,), device=device)
    keep = draws.view(torch.int16)[:count].view(tuple(shape)) < kept - 2**15
    return keep.view(torch.uint8), 2**16 / kept


def fast_dropout(layer: nn.Dropout, x: Tensor) -> Tensor:
    if not layer.training or layer.p in (0, 1):
        return nn.Dropout.forward(layer, x)
    keep, factor = draw_mask(x.shape, layer.p, x.device)
    return (x * keep).mul_(factor)
