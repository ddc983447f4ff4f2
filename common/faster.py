"""The speed-ups of the model. Each is a function that changes a plain model in place.

Most replace one method of one kind of layer with another that computes the same thing. They do so
only where that method is stock, which means as we shipped it. If you have edited a layer, your
version keeps running, and the run's report names the speed-up that was left off there.

The weights keep their names, so a checkpoint does not depend on which speed-ups were applied.
The lines with `book.` do the same for the book's own GPTModel, and nothing for ours.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from .edits import book
from .edits.layers import (
    why_feed_forward_is_not_stock,
    why_head_cannot_grow,
    why_head_is_not_stock,
    why_mask_is_not_stock,
)
from .edits.stock import note_acting, note_left_off, replace_method, why_edited
from .lora import LoRALinear
from .loss import IGNORED, chunked_cross_entropy
from .model import (
    GELU,
    FeedForward,
    GPTModel,
    LayerNorm,
    MultiHeadAttention,
    TransformerBlock,
    future_mask,
)
from .qwen3 import RMSNorm, at_least_fp32
from .support.old_names import old_names

VOCAB_MULTIPLE = 64
# cuDNN's attention makes a slow plan for each new shape, and in sampling every call has a new one.
FOR_ANY_SHAPE = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.OVERRIDEABLE,
    SDPBackend.MATH,
]


def fresh_mask(attention: MultiHeadAttention, n: int, device: torch.device) -> Tensor:
    return future_mask(n, device)


def make_masks_on_the_fly(model: nn.Module) -> None:
    """Every layer stores the same n x n mask, which takes next to no time to make again."""
    speedup, unless = "mask_on_the_fly", why_mask_is_not_stock
    replace_method(model, MultiHeadAttention, "causal_mask", fresh_mask, speedup, unless=unless)
    if book.is_another_model(model):
        book.could_not(speedup, "this model's checkpoints may hold its masks")


def native_layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    # Under 03, a block's weights arrive in 16 bits, while x is in fp32.
    weight, bias = norm.weight.to(x.dtype), norm.bias.to(x.dtype)
    return F.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


def native_rms_norm(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    return F.rms_norm(at_least_fp32(x), norm.normalized_shape, at_least_fp32(norm.weight), norm.eps)


def native_gelu(gelu: GELU, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def use_native_layers(model: nn.Module, rms_norm: Callable = native_rms_norm) -> None:
    """Each operator of a hand-written layer reads a whole tensor and writes a new one, which
    backward often has to keep. torch's own kernel for the layer reads once and writes once."""
    replace_method(model, LayerNorm, "forward", native_layer_norm, "native_layers")
    replace_method(model, RMSNorm, "forward", rms_norm, "native_layers")
    replace_method(model, GELU, "forward", native_gelu, "native_layers")
    book.replace_forward(model, "LayerNorm", book.native_layer_norm, "native_layers")
    book.replace_forward(model, "GELU", native_gelu, "native_layers")


def fused_attend(
    layer: MultiHeadAttention, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    n, seen = queries.shape[2], keys.shape[2]
    rate = layer.dropout.p if layer.dropout.training else 0.0
    if rate and not queries.is_cuda:  # only CUDA's kernels are known to apply dropout
        return type(layer).attend(layer, queries, keys, values)
    # is_causal takes the queries for the first n tokens. With a cache they are the last n.
    allowed = ~future_mask(seen, keys.device)[-n:] if 1 < n < seen else None
    with nullcontext() if layer.training else sdpa_kernel(FOR_ANY_SHAPE):
        return F.scaled_dot_product_attention(
            queries, keys, values, attn_mask=allowed, dropout_p=rate, is_causal=n == seen
        )


def fuse_attention(model: nn.Module, attend: Callable = fused_attend) -> None:
    """The scores, (b, n_heads, n, n), grow with the square of the context. The fused kernel works
    through them in small blocks, never stores them, and skips the blocks that are masked."""
    speedup, unless = "fused_attention", why_mask_is_not_stock
    skips = {"dropout": nn.Dropout}  # the kernel applies the dropout itself
    replace_method(model, MultiHeadAttention, "attend", attend, speedup, skips, unless)
    book.replace_forward(model, "MultiHeadAttention", book.fused_attention, speedup)


def pad_vocabulary(model: GPTModel) -> None:
    """Tensor cores multiply in tiles, and 50,257 is odd. So add 47 rows of zeros to out_head.
    Their logits are cut off before the loss and before sampling."""
    if book.is_another_model(model):
        book.could_not("pad_vocab", "this model would not cut the new logits off")
    elif reason := why_head_cannot_grow(model):
        note_left_off(model, "pad_vocab", reason)
    elif spare := -len(model.out_head.weight) % VOCAB_MULTIPLE:
        head = model.out_head  # a tied tok_emb grows with it
        head.weight.data = F.pad(head.weight.data, (0, 0, 0, spare))
        head.out_features += spare


def chunk_loss(
    model: GPTModel, compute: Callable = chunked_cross_entropy, answers_only: bool = False
) -> None:
    """The logits are the largest tensor of a step. loss.py never holds more than a slice."""

    def chunked_loss(model: GPTModel, x: Tensor, targets: Tensor) -> Tensor:
        x, targets = x.flatten(0, 1), targets.flatten()
        # A prompt's tokens need no logits. But picking out the others makes a new shape in each
        # step, and a wait for the device. On a GPU, or in compiled code, that costs more.
        if answers_only and x.is_cpu and not torch.compiler.is_compiling():
            answers = (targets != IGNORED).nonzero().flatten()
            x, targets = x[answers], targets[answers]
        return compute(x, model.out_head.weight, targets, model.cfg.vocab_size)

    speedup, unless = "chunked_loss", why_head_is_not_stock
    replace_method(model, GPTModel, "loss", chunked_loss, speedup, unless=unless, runs=compute)
    book.chunk_loss(model, compute)


def checkpointed_feed_forward(feed_forward: FeedForward, x: Tensor) -> Tensor:
    widen, gelu, narrow = feed_forward.layers
    wide = widen(x)  # (b, n, 4 * emb_dim)
    return checkpoint(lambda wide: narrow(gelu(wide)), wide, use_reentrant=False)


def recompute_gelu(model: nn.Module, feed_forward: Callable = checkpointed_feed_forward) -> None:
    """GELU's output is a quarter of all that a block keeps for backward, and is quick to compute
    again. `checkpoint` keeps only a function's input, and reruns as much as backward needs."""
    speedup, unless = "recompute_gelu", why_feed_forward_is_not_stock
    replace_method(model, FeedForward, "forward", feed_forward, speedup, unless=unless)
    book.replace_forward(model, "FeedForward", checkpointed_feed_forward, speedup)


def checkpointed_block(block: TransformerBlock, *inputs: Any) -> Tensor:
    forward = partial(type(block).forward, block)
    return checkpoint(forward, *inputs, use_reentrant=False) if block.training else forward(*inputs)


def checkpoint_blocks(model: nn.Module) -> None:
    """The same idea, taken all the way: keep only each block's input, and pay for the memory
    with a second forward pass. An edited block might count its passes, so it is left alone."""
    speedup = "activation_checkpointing"
    replace_method(model, TransformerBlock, "forward", checkpointed_block, speedup, {}, why_edited)
    book.replace_forward(model, "TransformerBlock", checkpointed_block, speedup)


def cast_frozen_matrices(model: nn.Module, dtype: torch.dtype) -> None:
    """Under LoRA, autocast would make the same 16-bit copy of each matrix in every pass. A frozen
    matrix has no small updates to lose, so the copy can take its place."""
    if reason := "it was edited" if "_edit_fingerprint" in vars(model) else why_edited(model):
        note_left_off(model, "cast_frozen", reason)
        return
    for layer in model.modules():
        if isinstance(layer, LoRALinear) and not layer.weight.requires_grad:
            layer.weight.data = layer.weight.data.to(dtype)
    note_acting(model, "cast_frozen")


def use_kernels(model: nn.Module, replacements: Iterable[Callable[[nn.Module], None]]) -> None:
    """Some files in kernels/ have no simple form here. Each replaces a method in the same way."""
    for replace_in in replacements:
        replace_in(model)


def compile_blocks(model: GPTModel) -> None:
    """The compiler fuses neighbouring operators into one kernel, so their results never travel to
    memory and back. All blocks have the same code, so it compiles one for them all."""
    torch._dynamo.config.recompile_limit = 32  # each shape of batch needs a version of its own
    for block in model.trf_blocks:
        block.compile(dynamic=False)


__getattr__ = old_names("faster")
