"""Choose the form in which each speed-up runs: the lesson's own, or a tuned one from this folder.

A tuned form computes the same thing. It is chosen where it was timed to be faster, and never in
place of a simple form that a reader has edited.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import nn

from .. import faster, loss
from ..config import Speedups
from ..edits.fingerprints import edit_fingerprint
from ..edits.layers import why_feed_forward_is_not_stock, why_mask_is_not_stock
from ..edits.stock import replace_method, stand_in
from ..lora import LoRALinear
from ..model import GELU, FeedForward, MultiHeadAttention
from ..precision import Precision
from ..qwen3 import Qwen3Attention, RMSNorm
from .adapters import fused_lora
from .attention import blockwise_attend
from .dropout import fast_dropout
from .gelu import fused_feed_forward
from .loss_fp32 import fp32_cross_entropy
from .loss_tiles import tiled_cross_entropy
from .one_token import one_token_linear
from .onednn import onednn_linear, onednn_mm
from .rms_norm import fused_rms_norm
from .rope import fused_heads, use_rope_table
from .shared_prefix import share_prefix


@dataclass(frozen=True)
class Kernels:
    loss: Callable = loss.chunked_cross_entropy
    rms_norm: Callable = faster.native_rms_norm
    attend: Callable = faster.fused_attend
    feed_forward: Callable = faster.checkpointed_feed_forward
    others: tuple[Callable[[nn.Module], None], ...] = ()  # each replaces a method in a model


def choose_kernels(model: nn.Module, on: Speedups, precision: Precision | None) -> Kernels:
    """Without a precision, the model is only to be evaluated, and on any device."""
    kernels = Kernels(loss=_choose_loss(on, precision), others=(*_others(on, precision),))
    if not (precision and _cpu_kernels_pay(on, precision)):
        return kernels
    if not edit_fingerprint(kernels.rms_norm):
        kernels = replace(kernels, rms_norm=fused_rms_norm)
    lacks_amx = not _is_intel(precision)  # torch's own kernel is tuned for that
    if precision.name == "bf16" and lacks_amx and not edit_fingerprint(kernels.attend):
        kernels = replace(kernels, attend=blockwise_attend)
    if precision.name == "fp32" and _all_have_the_books_gelu(model):
        kernels = replace(kernels, feed_forward=partial(fused_feed_forward, matmul=_matmul(on)))
    return kernels


def tune_for_sampling(model: nn.Module, precision: Precision, onednn: bool) -> None:
    if precision.name == "fp32" and _is_on_a_cpu(precision) and "AMD" in precision.hardware.name:
        usual = onednn_linear if onednn else nn.Linear.forward
        for kind, otherwise in ((nn.Linear, usual), (LoRALinear, LoRALinear.forward)):
            linear = partial(one_token_linear, otherwise=otherwise)
            replace_method(model, kind, "forward", linear, "tuned_kernels")


def _choose_loss(on: Speedups, precision: Precision | None) -> Callable:
    lesson = loss.chunked_cross_entropy
    if edit_fingerprint(lesson):
        return lesson
    in_fp16 = precision and precision.dtype == torch.float16
    if on.tuned_kernels and _is_on_a_cpu(precision) and not in_fp16:
        if precision and precision.name == "fp32" and not on.onednn:
            return partial(fp32_cross_entropy, one_tile=_is_intel(precision))
        return partial(tiled_cross_entropy, matmul=_matmul(on))
    if not (on.compile and precision):
        return lesson
    suits_triton = precision.hardware.backend == "nvidia" and precision.dtype == torch.bfloat16
    if on.tuned_kernels and suits_triton and find_spec("triton"):
        from .loss_triton import triton_cross_entropy

        return triton_cross_entropy
    return partial(lesson, per_chunk=torch.compile(loss._loss_and_gradient))


def _others(on: Speedups, precision: Precision | None) -> Iterator[Callable]:
    if on.fast_dropout:
        yield _replacing(nn.Dropout, "forward", fast_dropout, "fast_dropout")
    if on.onednn:
        yield _replacing(nn.Linear, "forward", onednn_linear, "onednn")
    if on.share_prefix:
        yield share_prefix
    if on.tuned_kernels and on.compile and not _is_on_a_cpu(precision):
        yield use_rope_table
    if not _cpu_kernels_pay(on, precision):
        return
    if on.native_layers:
        lora = partial(fused_lora, matmul=_matmul(on))
        yield _replacing(LoRALinear, "forward", lora, "native_layers")
    if on.native_layers and precision:
        norms = dict.fromkeys(("q_norm", "k_norm"), (RMSNorm, nn.Identity))
        yield _replacing(
            Qwen3Attention, "heads", fused_heads, "native_layers", norms, _why_not_norms
        )
    if on.fast_dropout and precision and precision.name in ("fp32", "bf16"):
        yield _use_blockwise_attention


def _replacing(*arguments: object) -> Callable[[nn.Module], None]:
    return lambda model: replace_method(model, *arguments)  # type: ignore[arg-type]


def _use_blockwise_attention(model: nn.Module) -> None:
    kind, skips, unless = MultiHeadAttention, {"dropout": nn.Dropout}, why_mask_is_not_stock
    for layer in model.modules():
        if isinstance(layer, kind) and vars(layer.dropout).get("p"):
            replace_method(layer, kind, "attend", blockwise_attend, "fast_dropout", skips, unless)


def _is_on_a_cpu(precision: Precision | None) -> bool:
    return precision is None or precision.hardware.backend == "cpu"


def _is_intel(precision: Precision) -> bool:
    return "Intel" in precision.hardware.name


def _cpu_kernels_pay(on: Speedups, precision: Precision | None) -> bool:
    """A compiler does better with the simple forms."""
    return on.tuned_kernels and _is_on_a_cpu(precision) and not on.compile


def _matmul(on: Speedups) -> loss.Matmul:
    return onednn_mm if on.onednn else torch.mm


def _all_have_the_books_gelu(model: nn.Module) -> bool:
    """Which is what the fused feed-forward layer computes, with a bias after it."""
    layers = (layer for layer in model.modules() if isinstance(layer, FeedForward))
    parts = [layer.layers for layer in layers if not why_feed_forward_is_not_stock(layer)]
    fit = all(isinstance(gelu, GELU) and narrow.bias is not None for _, gelu, narrow in parts)
    simple_forms = faster.native_gelu, faster.checkpointed_feed_forward
    return fit and not any(map(edit_fingerprint, simple_forms))


def _why_not_norms(layer: Qwen3Attention) -> str:
    norms = layer.q_norm, layer.k_norm
    differ = len({getattr(norm, "eps", "no norm") for norm in norms}) > 1
    running = filter(None, (stand_in(norm, "forward") for norm in norms))
    edited = differ or any(map(edit_fingerprint, running))
    return "its norms were edited" if edited else ""
