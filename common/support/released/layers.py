"""Each layer twice, with the same weights: written out as in the book, and as one fused call."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .config import ModelConfig, Speedups
from .kernels.onednn import OneDNNLinear


class LayerNorm(nn.LayerNorm):
    """Many passes over the activations, where nn.LayerNorm's kernel makes one."""

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        spread = (x.var(-1, correction=0, keepdim=True) + self.eps).sqrt()
        return centred / spread * self.weight + self.bias


class GELU(nn.Module):
    """Each operation here makes a new tensor, four times the model's width."""

    def forward(self, x: Tensor) -> Tensor:
        gate = torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        return x * (1 + gate) / 2


class FastDropout(nn.Dropout):
    """A CPU draws random numbers one at a time, so cut each 64-bit draw into four of 16 bits."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        kept = min(max(round((1 - self.p) * 2**16), 1), 2**16 - 1)  # out of 65,536
        draws = torch.randint(-(2**63), 2**63 - 1, ((x.numel() + 3) // 4,), device=x.device)
        keep = draws.view(torch.int16)[: x.numel()].view(x.shape) < kept - 2**15
        return (x * keep.view(torch.uint8)).mul_(2**16 / kept)


def layer_norm(width: int, speedups: Speedups) -> nn.LayerNorm:
    return (nn.LayerNorm if speedups.native_layers else LayerNorm)(width)


def linear(d_in: int, d_out: int, speedups: Speedups, bias: bool = True) -> nn.Linear:
    return (OneDNNLinear if speedups.onednn else nn.Linear)(d_in, d_out, bias)


def dropout(rate: float, speedups: Speedups) -> nn.Dropout:
    return (FastDropout if speedups.fast_dropout else nn.Dropout)(rate)


class KVCache:
    """One layer's keys and values so far, so that sampling computes each token once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        b, n_heads, num_tokens, head_dim = keys.shape
        if self.length == 0:
            self.store = keys.new_empty(2, b, n_heads, self.capacity, head_dim)
        start, self.length = self.length, self.length + num_tokens
        self.store[0, :, :, start : self.length] = keys
        self.store[1, :, :, start : self.length] = values
        return self.store[0, :, :, : self.length], self.store[1, :, :, : self.length]


class MultiHeadAttention(nn.Module):
    mask: Tensor | None

    def __init__(self, cfg: ModelConfig, speedups: Speedups) -> None:
        super().__init__()
        self.n_heads = cfg.n_heads
        self.fused = speedups.fused_attention
        self.qkv = linear(cfg.emb_dim, 3 * cfg.emb_dim, speedups, cfg.qkv_bias)
        self.out_proj = linear(cfg.emb_dim, cfg.emb_dim, speedups)
        self.dropout = dropout(cfg.drop_rate, speedups)
        stored = None if speedups.mask_on_the_fly else _future(cfg.context_length, "cpu")
        self.register_buffer("mask", stored, persistent=False)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        # (b, num_tokens, 3 * emb_dim) -> three of (b, n_heads, num_tokens, head_dim)
        parts = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        if cache is not None:  # holds nothing yet, or x is the one token that follows
            keys, values = cache.extend(keys, values)
        rate = self.dropout.p if self.training else 0.0
        # Only CUDA's fused kernels are known to apply dropout. A CPU has none; MPS has skipped it.
        if self.fused and (rate == 0 or x.is_cuda):
            context = F.scaled_dot_product_attention(
                queries, keys, values, dropout_p=rate, is_causal=x.shape[1] > 1
            )
        else:
            context = self.attend(queries, keys, values)
        return self.out_proj(context.transpose(1, 2).flatten(2))  # (b, num_tokens, emb_dim)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attention by hand. The fused kernel never stores these scores."""
        n = keys.shape[2]
        scores = queries @ keys.mT / math.sqrt(keys.shape[3])  # (b, n_heads, num_tokens, n)
        future = _future(n, scores.device) if self.mask is None else self.mask[:n, :n]
        scores.masked_fill_(future[-queries.shape[2] :], -math.inf)
        return self.dropout(scores.softmax(-1)) @ values


def _future(n: int, device: torch.device | str) -> Tensor:
    positions = torch.arange(n, device=device)
    return positions > positions[:, None]  # (n, n): true where a token would look ahead


class FeedForward(nn.Module):
    def __init__(self, cfg: ModelConfig, speedups: Speedups) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            linear(cfg.emb_dim, 4 * cfg.emb_dim, speedups),
            nn.GELU("tanh") if speedups.native_layers else GELU(),
            linear(4 * cfg.emb_dim, cfg.emb_dim, speedups),
        )
        self.recompute = speedups.recompute_gelu and not speedups.activation_checkpointing

    def forward(self, x: Tensor) -> Tensor:
        if not self.recompute or torch.compiler.is_compiling():  # a compiler decides for itself
            return self.layers(x)
        widen, gelu, narrow = self.layers
        before = widen(x)  # (b, num_tokens, 4 * emb_dim)
        after = gelu(before)
        # `after` is a quarter of all that a block keeps for backward, and quick to make again.
        address = after.data_ptr()
        with saved_tensors_hooks(
            lambda kept: kept.shape if kept.data_ptr() == address else kept,
            lambda kept: gelu(before).view(kept) if isinstance(kept, torch.Size) else kept,
        ):
            return narrow(after)


class TransformerBlock(nn.Module):
    def __init__(self, cfg: ModelConfig, speedups: Speedups) -> None:
        super().__init__()
        self.norm1 = layer_norm(cfg.emb_dim, speedups)
        self.att = MultiHeadAttention(cfg, speedups)
        self.norm2 = layer_norm(cfg.emb_dim, speedups)
        self.ff = FeedForward(cfg, speedups)
        self.drop_shortcut = dropout(cfg.drop_rate, speedups)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        x = x + self.drop_shortcut(self.att(self.norm1(x), cache))
        return x + self.drop_shortcut(self.ff(self.norm2(x)))
