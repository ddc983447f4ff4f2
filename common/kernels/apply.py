"""Put the tuned forms into a model, and read back which speed-ups it has."""

from functools import partial

import torch
from torch import nn

from .. import faster
from ..config import Speedups
from ..fp8 import convert_to_fp8
from ..model import GPTModel
from ..precision import Precision
from .dropout import fast_dropout
from .loss_tiles import tiled_cross_entropy
from .onednn import onednn_linear, onednn_mm

METHODS = {  # the function that stands in for a method: the speed-up that it belongs to
    "fresh_mask": "mask_on_the_fly",
    "forward": "native_layers",
    "native_rms_norm": "native_layers",
    "native_gelu": "native_layers",
    "fused_attend": "fused_attention",
    "fast_dropout": "fast_dropout",
    "chunked_loss": "chunked_loss",
    "onednn_linear": "onednn",
    "forgetful_feed_forward": "recompute_gelu",
    "forgetful_block": "activation_checkpointing",
}


def use_tuned_kernels(model: nn.Module, on: Speedups, precision: Precision | None) -> None:
    """Call it after faster.py's transforms. A compiler does better with the simple forms."""
    for layer in model.modules():
        if on.fast_dropout and type(layer) is nn.Dropout:
            vars(layer)["forward"] = partial(fast_dropout, layer)
        if on.onednn and type(layer) is nn.Linear:
            vars(layer)["forward"] = partial(onednn_linear, layer)
    in_fp16 = precision is not None and precision.loss_scaling
    if isinstance(model, GPTModel) and "loss" in vars(model) and (in_fp16 or not on.compile):
        matmul = onednn_mm if on.onednn else torch.mm
        faster.chunk_loss(model, partial(tiled_cross_entropy, matmul=matmul))


def apply_speedups(model: nn.Module, on: Speedups, precision: Precision | None = None) -> None:
    """What 01 spells out, as one call."""
    transforms = [
        (on.mask_on_the_fly, faster.make_masks_on_the_fly),
        (on.native_layers, faster.use_native_layers),
        (on.fused_attention, faster.fuse_attention),
        (on.recompute_gelu, faster.recompute_gelu),
        (on.activation_checkpointing, faster.checkpoint_blocks),
    ]
    for wanted, transform in transforms:
        if wanted:
            transform(model)
    if isinstance(model, GPTModel):
        if on.pad_vocab:
            faster.pad_vocabulary(model)
        if on.chunked_loss:
            faster.chunk_loss(model)
        if precision and precision.name == "fp8":
            convert_to_fp8(model.trf_blocks, precision.hardware)
    use_tuned_kernels(model, on, precision)


def speedups_in(model: GPTModel) -> set[str]:
    """Read from the model itself: a transform leaves alone a layer that was edited."""
    swapped = (v for layer in model.modules() for v in vars(layer).values() if type(v) is partial)
    found = {METHODS.get(getattr(method.func, "__name__", ""), "") for method in swapped}
    if len(model.out_head.weight) % faster.VOCAB_MULTIPLE == 0:
        found.add("pad_vocab")
    return found
