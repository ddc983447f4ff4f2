"""What 01 spells out, as one call, for the commands that need a fast model but teach nothing."""

from torch import nn

from .. import faster
from ..config import Speedups
from ..fp8 import convert_to_fp8
from ..model import GPTModel
from ..precision import Precision
from ..support.old_names import old_names
from .choose import choose_kernels

INFERENCE = Speedups(mask_on_the_fly=True, native_layers=True, fused_attention=True)


def apply_speedups(
    model: nn.Module, on: Speedups, precision: Precision | None = None, answers_only: bool = False
) -> None:
    """Compiling the blocks is left to the caller."""
    kernels = choose_kernels(model, on, precision)
    if on.mask_on_the_fly:
        faster.make_masks_on_the_fly(model)
    if on.native_layers:
        faster.use_native_layers(model, kernels.rms_norm)
    if on.fused_attention:
        faster.fuse_attention(model, kernels.attend)
    if on.recompute_gelu:
        faster.recompute_gelu(model, kernels.feed_forward)
    if on.activation_checkpointing:
        faster.checkpoint_blocks(model)
    if isinstance(model, GPTModel):
        if on.pad_vocab:
            faster.pad_vocabulary(model)
        if on.chunked_loss:
            faster.chunk_loss(model, kernels.loss, answers_only)
        if precision and precision.name == "fp8":
            convert_to_fp8(model.trf_blocks, precision.hardware)
    if on.cast_frozen and precision:
        faster.cast_frozen_matrices(model, precision.dtype)
    faster.use_kernels(model, kernels.others)


__getattr__ = old_names("kernels")
