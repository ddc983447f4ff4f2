"""Put the tuned forms into a model, and read back which speed-ups it has."""

import math
from collections.abc import Callable
from functools import partial
from types import MethodType

import torch
from torch import Tensor, nn

from .. import faster
from ..config import Speedups
from ..faster import example, first_width, swap
from ..fp8 import convert_to_fp8
from ..loss import IGNORED, chunked_cross_entropy
from ..model import GELU, FeedForward, GPTModel, MultiHeadAttention
from ..precision import Precision
from ..qwen3 import Qwen3Attention, RMSNorm
from .attention import blockwise_attend
from .dropout import fast_dropout
from .gelu import fused_feed_forward
from .loss_fp32 import fp32_cross_entropy
from .loss_tiles import Matmul, tiled_cross_entropy
from .onednn import onednn_linear, onednn_mm
from .rms_norm import fused_heads, fused_rms_norm
from .rope_table import add_rope_table, heads_from_table

METHODS = {  # the function that stands in for a method: the speed-up that it belongs to
    "fresh_mask": "mask_on_the_fly",
    "native_layer_norm": "native_layers",
    "native_rms_norm": "native_layers",
    "native_gelu": "native_layers",
    "fused_rms_norm": "native_layers",
    "fused_gelu": "recompute_gelu",
    "fused_attend": "fused_attention",
    "fast_dropout": "fast_dropout",
    "chunked_loss": "chunked_loss",
    "onednn_linear": "onednn",
    "forgetful_feed_forward": "recompute_gelu",
    "forgetful_block": "activation_checkpointing",
}


def use_tuned_kernels(model: nn.Module, on: Speedups, precision: Precision | None) -> None:
    """Call it after faster.py's transforms. Most replace a simple form that those put in."""
    for layer in model.modules():
        if on.fast_dropout and type(layer) is nn.Dropout:
            vars(layer)["forward"] = MethodType(fast_dropout, layer)
        if on.onednn and type(layer) is nn.Linear:
            vars(layer)["forward"] = MethodType(onednn_linear, layer)
    on_a_gpu = precision is not None and precision.hardware.backend != "cpu"
    if on.compile and on_a_gpu and isinstance(model, GPTModel):
        for layer in faster.layers(model, Qwen3Attention):
            add_rope_table(layer, model.cfg.context_length)
            swap(layer, "heads", heads_from_table, example(1, 4, layer.qkv.out_features), 3)
    if on.compile or on_a_gpu:  # the rest is for a CPU. A compiler does better with simple forms.
        return
    matmul = onednn_mm if on.onednn else torch.mm
    cpu_fp32 = precision is not None and (precision.hardware.backend, precision.name) == (
        "cpu",
        "fp32",
    )
    if isinstance(model, GPTModel) and "loss" in vars(model):
        tiled = partial(tiled_cross_entropy, matmul=matmul)
        kernel = fp32_cross_entropy if cpu_fp32 and not on.onednn else tiled
        faster.chunk_loss(model, partial(loss_by_kernel, kernel))
    if cpu_fp32:
        _use_cpu_layers(model, on, matmul)


def loss_by_kernel(
    kernel: Callable, hidden: Tensor, weight: Tensor, targets: Tensor, vocab_size: int
) -> Tensor:
    """The kernels always make gradients, and count every target. This gives them loss.py's ways."""
    if not torch.is_grad_enabled():
        return chunked_cross_entropy(hidden, weight, targets, vocab_size)
    counts = targets != IGNORED
    # A row of zeros gives the weights no gradient, and has a loss of log(vocab_size).
    mean = kernel(hidden * counts[:, None], weight, targets * counts, vocab_size)
    surplus = (~counts).sum() / counts.sum()
    return mean * (1 + surplus) - surplus * math.log(vocab_size)


def _use_cpu_layers(model: nn.Module, on: Speedups, matmul: Matmul) -> None:
    def fused_gelu(layer: FeedForward, x: Tensor) -> Tensor:
        return fused_feed_forward(layer, x, matmul)

    for layer in model.modules():
        if on.recompute_gelu and isinstance(layer, FeedForward):
            if [type(part) for part in layer.layers] == [nn.Linear, GELU, nn.Linear]:
                swap(layer, "forward", fused_gelu, example(2, first_width(layer)))
        elif on.native_layers and isinstance(layer, RMSNorm):
            swap(layer, "forward", fused_rms_norm, example(2, *layer.normalized_shape))
        elif on.native_layers and isinstance(layer, Qwen3Attention):
            swap(layer, "heads", fused_heads, example(1, 4, layer.qkv.out_features), 3)
        elif on.fast_dropout and isinstance(layer, MultiHeadAttention) and layer.dropout.p:
            swap(layer, "attend", blockwise_attend, *example(3, 1, layer.n_heads, 256, 8))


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
    values = (value for layer in model.modules() for value in vars(layer).values())
    found = {METHODS.get(value.__name__, "") for value in values if type(value) is MethodType}
    if len(model.out_head.weight) % faster.VOCAB_MULTIPLE == 0:
        found.add("pad_vocab")
    return found
