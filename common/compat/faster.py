"""In 0.2, a method was swapped if the faster one gave the same output on a sample input."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..edits.layers import why_feed_forward_is_not_stock as odd_layers
from ..edits.layers import why_head_cannot_grow as reads_the_head
from ..edits.layers import why_head_is_not_stock as odd_head
from ..edits.layers import why_mask_is_not_stock as odd_mask
from ..faster import checkpointed_block as forgetful_block
from ..faster import checkpointed_feed_forward as forgetful_feed_forward
from ..model import GPTModel

Layer = TypeVar("Layer", bound=nn.Module)


@torch.no_grad()
def swap(layer: nn.Module, method: str, faster: Callable, *inputs: Any) -> None:
    """Make `layer.method(...)` call `faster(layer, ...)`, if both give the same for `inputs`."""
    trial = layer
    if not isinstance(layer, GPTModel):  # too large to copy, and its loss has no dropout
        trial = copy.deepcopy(layer).eval()
        for parameter in trial.parameters(recurse=False):  # a gain of 1 would hide a difference
            parameter.copy_(example(*parameter.shape))
    try:
        plain, fast = getattr(type(trial), method)(trial, *inputs), faster(trial, *inputs)
        torch.testing.assert_close(fast, plain, rtol=2e-3, atol=2e-3)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
        return
    vars(layer)[method] = partial(faster, layer)


def layers(model: nn.Module, kind: type[Layer]) -> Iterator[Layer]:
    return (layer for layer in model.modules() if isinstance(layer, kind))


def first_width(layer: nn.Module) -> int:
    return next(layers(layer, nn.Linear)).in_features


def example(*shape: int) -> Tensor:
    return 4 * torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 1
