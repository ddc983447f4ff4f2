"""Qwen3's architecture: the book's GPT with four parts exchanged, and no biases.

- RMSNorm is LayerNorm without the mean.
- RoPE gives the positions by turning queries and keys, in place of a table of embeddings.
- QK-norm keeps the attention scores from growing, so a higher learning rate is safe.
- SwiGLU lets one linear layer gate another, in place of GELU.

Llama and Qwen2 are the same but for QK-norm, which they lack, and Qwen2 has biases in `qkv`.
What is not written here is inherited from model.py, so the speed-ups apply unchanged.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig
from .model import (
    GPTModel,
    KVCache,
    MultiHeadAttention,
    TransformerBlock,
    future_mask,
    stock_parameters,
)

NORM_EPS = 1e-6
ROPE_BASE = 10_000.0  # the slowest pair of features turns by about 1 / ROPE_BASE a token
WIDENING = 3  # SwiGLU has three matrices to GELU's two, so it widens less


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int, eps: float | None = None) -> None:
        super().__init__(width, eps or NORM_EPS)

    def forward(self, x: Tensor) -> Tensor:
        x, eps = at_least_fp32(x), self.eps or NORM_EPS  # the squares would overflow in fp16
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * self.weight


def rope_angles(
    start: int, n: int, head_dim: int, device: torch.device, cfg: ModelConfig | None = None
) -> Tensor:
    """(n, head_dim / 2): each pair of features turns at a speed of its own."""
    base = cfg.rope_base if cfg and cfg.rope_base else ROPE_BASE
    speeds = base ** (-torch.arange(0, head_dim, 2, device=device) / head_dim)
    if cfg and cfg.rope_stretch:
        # Llama 3 reads longer texts than it first learnt on. A pair that made few turns in that
        # first context is slowed down, so that it meets no new angle. Fast pairs stay as they are.
        slowing, few_turns, many_turns, first_context = cfg.rope_stretch
        turns = first_context * speeds / (2 * math.pi)
        kept = ((turns - few_turns) / (many_turns - few_turns)).clamp(0, 1)
        speeds = speeds * (kept + (1 - kept) / slowing)
    return torch.arange(start, start + n, device=device)[:, None] * speeds


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Once both are turned, a query's product with a key depends only on their distance."""
    first, second = x.chunk(2, -1)  # feature i pairs with feature i + head_dim / 2
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Qwen3Attention(MultiHeadAttention):
    def __init__(self, cfg: ModelConfig) -> None:
        nn.Module.__init__(self)
        self.cfg, self.n_heads, head_dim = cfg, cfg.n_heads, cfg.head_size
        self.qkv = nn.Linear(cfg.emb_dim, (cfg.n_heads + 2 * cfg.kv_heads) * head_dim, cfg.qkv_bias)
        has_norms = cfg.arch not in ("llama", "qwen2")
        self.q_norm = RMSNorm(head_dim, cfg.norm_eps) if has_norms else nn.Identity()
        self.k_norm = RMSNorm(head_dim, cfg.norm_eps) if has_norms else nn.Identity()
        self.out_proj = nn.Linear(cfg.n_heads * head_dim, cfg.emb_dim, bias=False)
        self.dropout = nn.Dropout(0.0)  # a CPU's fused attention kernel has no dropout
        self.register_buffer("mask", future_mask(0), persistent=False)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        queries, keys, values = self.heads(self.qkv(x), start=cache.length if cache else 0)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        # A group of query heads may share one head of keys and values, to make the cache smaller.
        if (group := queries.shape[1] // keys.shape[1]) > 1:
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        return self.out_proj(self.attend(queries, keys, values).transpose(1, 2).flatten(2))

    def heads(self, qkv: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor]:
        """(b, n, all heads' features) -> three of (b, heads, n, head_dim)"""
        cfg = self.cfg
        heads = qkv.unflatten(-1, (-1, cfg.head_size))
        parts = heads.split([cfg.n_heads, cfg.kv_heads, cfg.kv_heads], dim=2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        angles = rope_angles(start, values.shape[2], cfg.head_size, qkv.device, cfg)
        # Only the queries and keys decide who attends to whom, so only they are turned.
        queries, keys = rotate(self.q_norm(queries), angles), rotate(self.k_norm(keys), angles)
        return queries.to(qkv.dtype), keys.to(qkv.dtype), values


def feed_forward_width(cfg: ModelConfig) -> int:
    return cfg.hidden_dim or WIDENING * cfg.emb_dim


class SwiGLU(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(cfg.emb_dim, feed_forward_width(cfg), bias=False)
        self.up = nn.Linear(cfg.emb_dim, feed_forward_width(cfg), bias=False)
        self.down = nn.Linear(feed_forward_width(cfg), cfg.emb_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))  # silu(x) is x * sigmoid(x)


class Qwen3Block(TransformerBlock):
    def __init__(self, cfg: ModelConfig) -> None:
        nn.Module.__init__(self)
        self.norm1 = RMSNorm(cfg.emb_dim, cfg.norm_eps)
        self.att = Qwen3Attention(cfg)
        self.norm2 = RMSNorm(cfg.emb_dim, cfg.norm_eps)
        self.ff = SwiGLU(cfg)
        self.drop_shortcut = nn.Dropout(cfg.drop_rate)


class Qwen3Model(GPTModel):
    def __init__(self, cfg: ModelConfig) -> None:
        nn.Module.__init__(self)
        self.cfg = cfg
        self.tok_emb = nn.Embedding(cfg.vocab_size, cfg.emb_dim)
        self.drop_emb = nn.Dropout(cfg.drop_rate)
        self.trf_blocks = nn.ModuleList(Qwen3Block(cfg) for _ in range(cfg.n_layers))
        self.final_norm = RMSNorm(cfg.emb_dim, cfg.norm_eps)
        self.out_head = nn.Linear(cfg.emb_dim, cfg.vocab_size, bias=False)
        if cfg.tie_head:
            self.out_head.weight = self.tok_emb.weight

    def embed(self, in_idx: Tensor, start: int) -> Tensor:
        return self.tok_emb(in_idx)  # the positions come in at each attention layer


def init_as_identity(model: GPTModel) -> None:
    """Each block starts by adding nothing to the shortcut, and so has nothing to unlearn."""
    for name, parameter in stock_parameters(model):
        if name.endswith(("out_proj.weight", "down.weight")):
            nn.init.zeros_(parameter)
        elif name in ("tok_emb.weight", "out_head.weight"):
            # With a tied head, each token's logit for itself starts at about emb_dim * std. A
            # wide model needs a smaller std, or it would begin by predicting its own input.
            nn.init.normal_(parameter, std=min(0.05, 6.4 / model.cfg.emb_dim))
