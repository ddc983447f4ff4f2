"""Carry faster.py's speed-ups over to the book's own classes, whose parts have other names.

A script with the book's model prints no report, so what cannot be changed gets a warning.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import stock
from .fingerprints import LIBRARY, edit_fingerprint
from .layers import why_feed_forward_is_not_stock, why_mask_is_not_stock


def is_another_model(model: nn.Module) -> bool:
    modules = {kind.__module__ for layer in model.modules() for kind in type(layer).mro()}
    return not modules & {f"{LIBRARY}.model", f"{LIBRARY}.qwen3"}


def could_not(speedup: str, reason: str, where: str = "") -> None:
    warnings.warn(f"{speedup.replace('_', '-')} is left off{where}, as {reason}.", stacklevel=2)


def replace_forward(model: nn.Module, name: str, faster: Callable, speedup: str) -> None:
    """In each layer of the book's class of that name, imported or pasted, call `faster` instead."""
    if not is_another_model(model):
        return
    layers = [(p, layer) for p, layer in model.named_modules() if type(layer).__name__ == name]
    if not layers:
        could_not(speedup, f"the model has no layer of the book's class {name}")
    for path, layer in layers:
        if not (reason := _why_not_the_books(layer)):
            stock.replace_method(layer, type(layer), "forward", faster, speedup)
            reason = stock.swaps_of(layer)[-1].left_off_because
        if reason:
            could_not(speedup, reason, f" in {path or 'the model'}")


def _why_not_the_books(layer: Any) -> str:
    name = type(layer).__name__
    if edit_fingerprint(type(layer).forward, f"book {name}.forward"):
        return "its code is not the book's"
    if name == "MultiHeadAttention":
        skipped = {"dropout": nn.Dropout}
        return stock.why_parts_differ(layer, skipped) or why_mask_is_not_stock(layer)
    if name == "FeedForward":
        gelu = (type(part) for part in layer.modules() if type(part).__name__ == "GELU")
        return why_feed_forward_is_not_stock(layer, next(gelu, nn.GELU))
    if name == "GPTModel":
        reason = stock.why_parts_differ(layer, {"out_head": nn.Linear})
        return reason or ("" if layer.out_head.bias is None else "its out_head has a bias")
    return stock.why_edited(layer)


def native_layer_norm(norm: Any, x: Tensor) -> Tensor:
    return F.layer_norm(
        x, norm.scale.shape, norm.scale.to(x.dtype), norm.shift.to(x.dtype), norm.eps
    )


def fused_attention(layer: Any, x: Tensor) -> Tensor:
    projections = layer.W_query, layer.W_key, layer.W_value
    q, k, v = (w(x).unflatten(-1, (layer.num_heads, -1)).transpose(1, 2) for w in projections)
    rate = layer.dropout.p if layer.dropout.training else 0.0
    if rate and not x.is_cuda:
        could_not("fused_attention", "only CUDA's fused kernels apply attention's dropout")
        return type(layer).forward(layer, x)
    context = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
    return layer.out_proj(context.transpose(1, 2).flatten(2))


def chunk_loss(model: nn.Module, compute: Callable) -> None:
    """The book's model returns logits. Now, as ours does, it returns the loss if given targets."""
    replace_forward(model, "GPTModel", partial(_logits_or_loss, compute=compute), "chunked_loss")


def _logits_or_loss(
    model: Any, in_idx: Tensor, targets: Tensor | None = None, *, compute: Callable
) -> Tensor:
    if targets is None:
        if model.training and torch.is_grad_enabled():
            could_not("chunked_loss", "it needs the targets: call loss = model(inputs, targets)")
        return type(model).forward(model, in_idx)
    positions = torch.arange(in_idx.shape[1], device=in_idx.device)
    x = model.trf_blocks(model.drop_emb(model.tok_emb(in_idx) + model.pos_emb(positions)))
    head = model.out_head.weight
    return compute(model.final_norm(x).flatten(0, 1), head, targets.flatten(), len(head))
