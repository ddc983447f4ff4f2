"""A linear layer for sampling, where one token meets all the weights.

That is a wait for memory, and on AMD's processors MKL does it on one thread. Cut into a stack of
matrices, the same weights are read by all the threads.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..lora import LoRALinear

PARTS = 16


def one_token_linear(layer: nn.Linear | LoRALinear, x: Tensor, otherwise: Callable) -> Tensor:
    d_out, d_in = layer.weight.shape
    if x.numel() != d_in or torch.is_grad_enabled():
        return otherwise(layer, x)
    even = d_out - d_out % PARTS
    column = x.reshape(1, d_in).T  # with other strides, MKL takes a path that is far slower
    stack = layer.weight[:even].view(PARTS, even // PARTS, d_in)
    y = torch.bmm(stack, column.expand(PARTS, d_in, 1)).flatten()
    if even < d_out:
        y = torch.cat([y, layer.weight[even:] @ column[:, 0]])
    y = (y if layer.bias is None else y.add_(layer.bias)).view(*x.shape[:-1], d_out)
    if isinstance(layer, LoRALinear):
        y += F.linear(F.linear(x, layer.lora_a), layer.lora_b)
    return y
