"""In 0.3 and 0.4, a script applied the simple forms, and one call then put tuned ones over them."""

from torch import nn

from .. import faster
from ..config import Speedups
from ..edits.stock import acting_swaps
from ..kernels.choose import Kernels, choose_kernels
from ..model import GPTModel
from ..precision import Precision


def use_tuned_kernels(model: nn.Module, on: Speedups, precision: Precision | None) -> None:
    kernels, simple = choose_kernels(model, on, precision), Kernels()
    running = [swap.runs for layer in model.modules() for swap in acting_swaps(layer)]
    if simple.rms_norm in running:
        faster.use_native_layers(model, kernels.rms_norm)
    if simple.feed_forward in running:
        faster.recompute_gelu(model, kernels.feed_forward)
    # Such a script compiles the whole model, and the compiler does better with the simple loss.
    is_tuned = kernels.loss is not simple.loss and not on.compile
    if simple.loss in running and is_tuned and isinstance(model, GPTModel):
        faster.chunk_loss(model, kernels.loss)
    if on.cast_frozen and precision:
        faster.cast_frozen_matrices(model, precision.dtype)
    faster.use_kernels(model, kernels.others)
