"""Put the tuned kernels into a model, in place of the simple forms that faster.py put there."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import faster, loss
from ..config import Speedups
from ..edits.stock import edit_fingerprint, note_left_off, replace_method, stand_in
from ..fp8 import convert_to_fp8
from ..lora import LoRALinear
from ..model import GELU, FeedForward, GPTModel, MultiHeadAttention
from ..precision import Precision
from ..qwen3 import Qwen3Attention, RMSNorm
from .adapters import cast_frozen_matrices, fused_lora
from .attention import blockwise_attend
from .dropout import fast_dropout
from .gelu import fused_feed_forward
from .loss_fp32 import fp32_cross_entropy
from .loss_tiles import Matmul, tiled_cross_entropy
from .onednn import onednn_linear, onednn_mm
from .rms_norm import fused_heads, fused_rms_norm
from .rope_table import add_rope_table, heads_from_table
from .shared_prefix import share_prefix

INFERENCE = Speedups(mask_on_the_fly=True, native_layers=True, fused_attention=True)


def use_tuned_kernels(model: nn.Module, on: Speedups, precision: Precision | None) -> None:
    """Call it after faster.py's functions. Like those, it leaves edited code alone."""
    if on.fast_dropout:
        replace_method(model, nn.Dropout, "forward", fast_dropout, "fast_dropout")
    if on.onednn:
        replace_method(model, nn.Linear, "forward", _unless_autocast(onednn_linear), "onednn")
    if on.cast_frozen and precision is not None:
        cast_frozen_matrices(model, precision.dtype)
    if on.share_prefix and isinstance(model, GPTModel):
        share_prefix(model)
    on_a_gpu = precision is not None and precision.hardware.backend != "cpu"
    if on.compile and on_a_gpu and isinstance(model, GPTModel):
        for layer in (layer for layer in model.modules() if isinstance(layer, Qwen3Attention)):
            add_rope_table(layer, model.cfg)
        replace_method(model, Qwen3Attention, "heads", heads_from_table, "rope_table")
    if on.compile or on_a_gpu:  # the rest is for a CPU. A compiler does better with simple forms.
        return
    matmul = onednn_mm if on.onednn else torch.mm
    in_fp32 = precision is not None and precision.name == "fp32"
    if isinstance(model, GPTModel) and stand_in(model, "loss"):
        if edit_fingerprint(loss.chunked_cross_entropy):
            note_left_off(model, "chunked_loss", "loss.py was edited")
        else:
            kernel = partial(tiled_cross_entropy, matmul=matmul)
            if precision and in_fp32 and not on.onednn:
                kernel = partial(fp32_cross_entropy, one_tile="Intel" in precision.hardware.name)
            faster.chunk_loss(model, partial(loss_by_kernel, kernel))
    if on.native_layers:
        replace_method(
            model, LoRALinear, "forward", partial(fused_lora, matmul=matmul), "native_layers"
        )
    if on.native_layers and precision is not None:
        replace_method(model, RMSNorm, "forward", fused_rms_norm, "native_layers")
        norms = dict.fromkeys(("q_norm", "k_norm"), (RMSNorm, nn.Identity))
        replace_method(
            model, Qwen3Attention, "heads", fused_heads, "native_layers", norms, _odd_norms
        )
    if in_fp32:
        _use_fp32_layers(model, on, matmul)


def loss_by_kernel(
    kernel: Callable, hidden: Tensor, weight: Tensor, targets: Tensor, vocab_size: int
) -> Tensor:
    """The kernels always make gradients, and they count every target. So they are used only in
    training, and are given only the tokens whose targets count."""
    counts = targets != loss.IGNORED
    if counts.any() and not counts.all():
        hidden, targets = hidden[counts], targets[counts]
    suits_a_frozen_head = getattr(kernel, "func", kernel) is fp32_cross_entropy
    only_for_a_learning_head = not suits_a_frozen_head and not weight.requires_grad
    if not torch.is_grad_enabled() or not counts.any() or only_for_a_learning_head:
        return loss.chunked_cross_entropy(hidden, weight, targets, vocab_size)
    return kernel(hidden, weight, targets, vocab_size)


def _use_fp32_layers(model: nn.Module, on: Speedups, matmul: Matmul) -> None:
    if on.recompute_gelu:
        fused = _unless_autocast(partial(fused_feed_forward, matmul=matmul))
        replace_method(model, FeedForward, "forward", fused, "recompute_gelu", unless=_odd_gelu)
    for layer in model.modules() if on.fast_dropout else ():
        if isinstance(layer, MultiHeadAttention) and vars(layer.dropout).get("p"):
            attend, skips = _unless_autocast(blockwise_attend, "attend"), {"dropout": nn.Dropout}
            kind = MultiHeadAttention
            replace_method(layer, kind, "attend", attend, "fast_dropout", skips, faster.odd_mask)


def _unless_autocast(kernel: Callable, method: str = "forward") -> Callable:
    """These kernels are for fp32, and an edit may run a part of the model under autocast."""

    def in_fp32(layer: nn.Module, *inputs: Any, **named: Any) -> Any:
        chosen = getattr(type(layer), method) if torch.is_autocast_enabled("cpu") else kernel
        return chosen(layer, *inputs, **named)

    return in_fp32


def _odd_gelu(layer: FeedForward) -> str:
    if reason := faster.odd_layers(layer):
        return reason
    _, gelu, narrow = layer.layers
    if not isinstance(gelu, GELU) or edit_fingerprint(stand_in(gelu, "forward")):
        return "its GELU is another than the book's"
    return "its last layer has no bias" if narrow.bias is None else ""


def _odd_norms(layer: Qwen3Attention) -> str:
    norms = layer.q_norm, layer.k_norm
    differ = len({getattr(norm, "eps", "no norm") for norm in norms}) > 1
    edited = differ or any(edit_fingerprint(stand_in(norm, "forward")) for norm in norms)
    return "its norms were edited" if edited else ""


def apply_speedups(
    model: nn.Module, on: Speedups, precision: Precision | None = None, answers_only: bool = False
) -> None:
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
            faster.chunk_loss(model, answers_only=answers_only)
        if precision and precision.name == "fp8":
            convert_to_fp8(model.trf_blocks, precision.hardware)
    use_tuned_kernels(model, on, precision)
