"""The speed-ups of the model. Each is a function that changes a plain model in place.

Most replace one method of one kind of layer with another that computes the same thing. They do so
only where that method is stock, which means as we shipped it. If you have edited a layer, your
version keeps running, and the run's report names the speed-up that was left off there.

The weights keep their names, so a checkpoint does not depend on which speed-ups were applied.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from .edits.stock import (
    note_left_off,
    replace_method,
    why_edited,
    why_not_stock,
    why_parts_differ,
)
from .fp8 import Float8Linear
from .loss import IGNORED, chunked_cross_entropy
from .model import (
    GELU,
    FeedForward,
    GPTModel,
    LayerNorm,
    MultiHeadAttention,
    TransformerBlock,
    future,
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


def make_masks_on_the_fly(model: nn.Module) -> None:
    """Every layer stores the same n x n mask, which takes next to no time to make again."""
    replace_method(
        model, MultiHeadAttention, "causal_mask", fresh_mask, "mask_on_the_fly", unless=odd_mask
    )


def fresh_mask(attention: MultiHeadAttention, n: int, device: torch.device) -> Tensor:
    return future(n, device)


def odd_mask(attention: MultiHeadAttention) -> str:
    mask = attention.mask
    is_causal = mask.numel() == 0 or torch.equal(mask, future(len(mask), mask.device))
    return "" if is_causal else "its mask was edited"


def use_native_layers(model: nn.Module) -> None:
    """Each operator of a hand-written layer reads a whole tensor and writes a new one, which
    backward often has to keep. torch's own kernel for the layer reads once and writes once."""
    replace_method(model, LayerNorm, "forward", native_layer_norm, "native_layers")
    replace_method(model, RMSNorm, "forward", native_rms_norm, "native_layers")
    replace_method(model, GELU, "forward", native_gelu, "native_layers")


def native_layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    # Under 03, a block's weights arrive in 16 bits, while x is in fp32.
    weight, bias = norm.weight.to(x.dtype), norm.bias.to(x.dtype)
    return F.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


def native_rms_norm(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    return F.rms_norm(at_least_fp32(x), norm.normalized_shape, at_least_fp32(norm.weight), norm.eps)


def native_gelu(gelu: GELU, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def fuse_attention(model: nn.Module) -> None:
    """The scores, (b, n_heads, n, n), grow with the square of the context. The fused kernel works
    through them in small blocks, never stores them, and skips the blocks that are masked."""
    skips = {"dropout": nn.Dropout}  # the kernel applies the dropout itself
    replace_method(
        model, MultiHeadAttention, "attend", fused_attend, "fused_attention", skips, odd_mask
    )


def fused_attend(
    layer: MultiHeadAttention, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    n, seen = queries.shape[2], keys.shape[2]
    rate = layer.dropout.p if layer.dropout.training else 0.0
    if rate and not queries.is_cuda:  # only CUDA's kernels are known to apply dropout
        return type(layer).attend(layer, queries, keys, values)
    # is_causal takes the queries for the first n tokens. With a cache they are the last n.
    allowed = ~future(seen, keys.device)[-n:] if 1 < n < seen else None
    with nullcontext() if layer.training else sdpa_kernel(FOR_ANY_SHAPE):
        return F.scaled_dot_product_attention(
            queries, keys, values, attn_mask=allowed, dropout_p=rate, is_causal=n == seen
        )


def pad_vocabulary(model: GPTModel) -> None:
    """Tensor cores multiply in tiles, and 50,257 is odd. So add 47 rows of zeros to out_head.
    Their logits are cut off before the loss and before sampling."""
    if reason := odd_head(model) or reads_the_head(model):
        note_left_off(model, "pad_vocab", reason)  # edited code might not cut the new logits off
        return
    head = model.out_head
    spare = -len(head.weight) % VOCAB_MULTIPLE
    if spare:  # a tied tok_emb grows with it
        head.weight.data = F.pad(head.weight.data, (0, 0, 0, spare))
        head.out_features += spare


def odd_head(model: GPTModel) -> str:
    """Why the way from the last block to the loss may not be the stock one."""
    parts = {"out_head": nn.Linear} | ({"tok_emb": nn.Embedding} if model.cfg.tie_head else {})
    if reason := why_parts_differ(model, parts):
        return reason
    if model.out_head.bias is not None:
        return "its out_head has a bias"
    # `hidden` comes before the output layer, and shares nothing with it unless the head is tied.
    return why_not_stock(model, GPTModel, "forward", "" if model.cfg.tie_head else "hidden")


def reads_the_head(model: GPTModel) -> str:
    """Why some other code may use out_head's weight, and so expect it to keep its shape."""
    has_a_hook = bool(model.out_head.weight._backward_hooks)
    return "its out_head has a hook" if has_a_hook else why_not_stock(model, GPTModel, "forward")


def chunk_loss(
    model: GPTModel, compute: Callable = chunked_cross_entropy, answers_only: bool = False
) -> None:
    """The logits are the largest tensor of a step. loss.py never holds more than a slice."""

    def chunked_loss(model: GPTModel, x: Tensor, targets: Tensor) -> Tensor:
        x, targets = x.flatten(0, 1), targets.flatten()
        # A prompt's tokens need no logits. But compiled code must know every shape beforehand.
        if answers_only and not torch.compiler.is_compiling():
            answers = (targets != IGNORED).nonzero().flatten()
            x, targets = x[answers], targets[answers]
        return compute(x, model.out_head.weight, targets, model.cfg.vocab_size)

    replace_method(model, GPTModel, "loss", chunked_loss, "chunked_loss", unless=odd_head)


def recompute_gelu(model: nn.Module) -> None:
    """GELU's output is a quarter of all that a block keeps for backward, and is quick to compute
    again. `checkpoint` keeps only a function's input, and reruns as much as backward needs."""
    faster = checkpointed_feed_forward
    replace_method(model, FeedForward, "forward", faster, "recompute_gelu", unless=odd_layers)


def checkpointed_feed_forward(feed_forward: FeedForward, x: Tensor) -> Tensor:
    widen, gelu, narrow = feed_forward.layers
    wide = widen(x)  # (b, n, 4 * emb_dim)
    return checkpoint(lambda wide: narrow(gelu(wide)), wide, use_reentrant=False)


def odd_layers(feed_forward: FeedForward) -> str:
    linear = nn.Linear, Float8Linear
    parts: dict = {"layers": nn.Sequential, "layers.1": (GELU, nn.GELU), "layers.2": linear}
    reason = why_parts_differ(feed_forward, parts)
    return reason or ("" if len(feed_forward.layers) == 3 else "its layers were edited")


def checkpoint_blocks(model: nn.Module) -> None:
    """The same idea, taken all the way: keep only each block's input, and pay for the memory
    with a second forward pass. An edited block might count its passes, so it is left alone."""
    speedup = "activation_checkpointing"
    replace_method(model, TransformerBlock, "forward", checkpointed_block, speedup, {}, why_edited)


def checkpointed_block(block: TransformerBlock, *inputs: Any) -> Tensor:
    forward = partial(type(block).forward, block)
    return checkpoint(forward, *inputs, use_reentrant=False) if block.training else forward(*inputs)


__getattr__ = old_names("faster")
