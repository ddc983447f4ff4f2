"""The speed-ups of the model. Each is a function that changes a plain model in place.

Most replace one method of one kind of layer with another that computes the same thing. The
weights keep their names, so a checkpoint does not depend on which were applied. Apply them while
the model is on the CPU.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from .loss import chunked_cross_entropy
from .model import GELU, FeedForward, GPTModel, MultiHeadAttention, TransformerBlock, future
from .qwen3 import at_least_fp32

Layer = TypeVar("Layer", bound=nn.Module)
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
    for attention in layers(model, MultiHeadAttention):
        swap(attention, "causal_mask", fresh_mask, 1024, None)
        attention.mask = future(0)


def fresh_mask(attention: MultiHeadAttention, n: int, device: torch.device) -> Tensor:
    return future(n, device)


def use_native_layers(model: nn.Module) -> None:
    """Each operator of a hand-written layer reads a whole tensor and writes a new one, which
    backward often has to keep. torch's own kernel for the layer reads once and writes once."""
    for norm in layers(model, nn.LayerNorm):
        swap(norm, "forward", native_layer_norm, example(2, *norm.normalized_shape))
    for rms_norm in layers(model, nn.RMSNorm):
        swap(rms_norm, "forward", native_rms_norm, example(2, *rms_norm.normalized_shape))
    for gelu in layers(model, GELU):
        swap(gelu, "forward", native_gelu, example(64))


def native_layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    # Under 03, a block's weights arrive in 16 bits. The norms still work in fp32.
    weight, bias = norm.weight.to(x.dtype), norm.bias.to(x.dtype)
    return F.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


def native_rms_norm(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    return F.rms_norm(at_least_fp32(x), norm.normalized_shape, at_least_fp32(norm.weight), norm.eps)


def native_gelu(gelu: GELU, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def fuse_attention(model: nn.Module) -> None:
    """The scores, (b, n_heads, n, n), grow with the square of the context. The fused kernel works
    through them in small blocks, never stores them, and skips the blocks that are masked."""
    for attention in layers(model, MultiHeadAttention):
        swap(attention, "attend", fused_attend, *example(3, 1, attention.n_heads, 256, 8))


def fused_attend(
    layer: MultiHeadAttention, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    n, seen = queries.shape[2], keys.shape[2]
    rate = layer.dropout.p if layer.training else 0.0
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
    head = model.out_head
    spare = -len(head.weight) % VOCAB_MULTIPLE
    head.weight.data = F.pad(head.weight.data, (0, 0, 0, spare))  # a tied tok_emb grows with it
    if head.bias is not None:
        head.bias.data = F.pad(head.bias.data, (0, spare))
    head.out_features += spare


def chunk_loss(model: GPTModel, compute: Callable = chunked_cross_entropy) -> None:
    """The logits are the largest tensor of a step. loss.py never holds more than a slice."""

    def chunked_loss(model: GPTModel, x: Tensor, targets: Tensor) -> Tensor:
        weight, vocab_size = model.out_head.weight, model.cfg.vocab_size
        return compute(x.flatten(0, 1), weight, targets.flatten(), vocab_size)

    if model.out_head.bias is None:
        large = 20 * example(1, 4, model.cfg.emb_dim)  # a cap on the logits must show
        swap(model, "loss", chunked_loss, large, torch.arange(4)[None])


def recompute_gelu(model: nn.Module) -> None:
    """GELU's output is a quarter of all that a block keeps for backward, and is quick to compute
    again. `checkpoint` keeps only a function's input, and reruns as much as backward needs."""
    for feed_forward in layers(model, FeedForward):
        swap(feed_forward, "forward", forgetful_feed_forward, example(2, first_width(feed_forward)))


def forgetful_feed_forward(feed_forward: FeedForward, x: Tensor) -> Tensor:
    widen, gelu, narrow = feed_forward.layers
    wide = widen(x)  # (b, n, 4 * emb_dim)
    return checkpoint(lambda wide: narrow(gelu(wide)), wide, use_reentrant=False)


def checkpoint_blocks(model: nn.Module) -> None:
    """The same idea, taken all the way: keep only each block's input, and pay for the memory
    with a second forward pass."""
    for block in layers(model, TransformerBlock):
        vars(block)["forward"] = MethodType(forgetful_block, block)


def forgetful_block(block: TransformerBlock, *inputs: Any) -> Tensor:
    forward = partial(type(block).forward, block)
    return checkpoint(forward, *inputs, use_reentrant=False) if block.training else forward(*inputs)


@torch.no_grad()
def swap(layer: nn.Module, method: str, faster: Callable, *inputs: Any) -> None:
    """Make `layer.method(...)` call `faster(layer, ...)`, if both give the same for `inputs`.

    So if you edit a layer, your version stays, and the run's report says so.
    """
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
    vars(layer)[method] = MethodType(faster, layer)


def layers(model: nn.Module, kind: type[Layer]) -> Iterator[Layer]:
    return (layer for layer in model.modules() if isinstance(layer, kind))


def first_width(layer: nn.Module) -> int:
    return next(layers(layer, nn.Linear)).in_features


def example(*shape: int) -> Tensor:
    return 4 * torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 1
