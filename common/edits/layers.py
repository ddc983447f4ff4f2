"""What a speed-up takes for granted about a layer, beyond its code. Each function says why that
does not hold, or returns "" if it does."""

from torch import nn

from ..fp8 import Float8Linear
from ..model import GELU, FeedForward, GPTModel, MultiHeadAttention, future_mask
from .stock import why_not_stock, why_parts_differ


def why_mask_is_not_stock(attention: MultiHeadAttention) -> str:
    mask = attention.mask
    is_causal = mask.numel() == 0 or mask.equal(future_mask(len(mask), mask.device).to(mask.dtype))
    return "" if is_causal else "its mask was edited"


def why_head_is_not_stock(model: GPTModel) -> str:
    """About the whole way from the last block to the loss."""
    parts = {"out_head": nn.Linear} | ({"tok_emb": nn.Embedding} if model.cfg.tie_head else {})
    if reason := why_parts_differ(model, parts):
        return reason
    if model.out_head.bias is not None:
        return "its out_head has a bias"
    # `hidden` comes before the output layer, and shares nothing with it unless the head is tied.
    return why_not_stock(model, GPTModel, "forward", "" if model.cfg.tie_head else "hidden")


def why_head_cannot_grow(model: GPTModel) -> str:
    """Edited code may read out_head's weight or its logits, and expect them to keep their shape."""
    if reason := why_head_is_not_stock(model):
        return reason
    has_a_hook = bool(model.out_head.weight._backward_hooks)
    return "its out_head has a hook" if has_a_hook else why_not_stock(model, GPTModel, "forward")


def why_feed_forward_is_not_stock(feed_forward: FeedForward, gelu: type = GELU) -> str:
    linear = nn.Linear, Float8Linear
    parts: dict = {"layers": nn.Sequential, "layers.1": (gelu, nn.GELU), "layers.2": linear}
    reason = why_parts_differ(feed_forward, parts)
    return reason or ("" if len(feed_forward.layers) == 3 else "its layers were edited")
