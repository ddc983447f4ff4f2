"""Qwen3's architecture: the book's GPT with four parts exchanged, and no biases.

- RMSNorm is LayerNorm without the mean.
- RoPE gives the positions by turning queries and keys, in place of a table of embeddings.
- QK-norm keeps the attention scores from growing, so a higher learning rate is safe.
- SwiGLU lets one linear layer gate another, in place of GELU.

What is not written here is inherited from model.py, so the speed-ups apply unchanged.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig
from .model import GPTModel, KVCache, MultiHeadAttention, TransformerBlock, future, stock_parameters

NORM_EPS = 1e-6
ROPE_BASE = 10_000.0  # the slowest pair of features turns by about 1 / ROPE_BASE a token
WIDENING = 3  # SwiGLU has three matrices to GELU's two, so it widens less


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, NORM_EPS)

    def forward(self, x: Tensor) -> Tensor:
        x, eps = at_least_fp32(x), self.eps or NORM_EPS  # the squares would overflow in fp16
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * self.weight


def rope_angles(start: int, n: int, head_dim: int, device: torch.device) -> Tensor:
    """(n, head_dim / 2): each pair of features turns at a speed of its own."""
    speeds = ROPE_BASE ** (-torch.arange(0, head_dim, 2, device=device) / head_dim)
    return torch.arange(start, start + n, device=device)[:, None] * speeds


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Once both are turned, a query's product with a key depends only on their distance."""
    first, second = x.chunk(2, -1)  # feature i pairs with feature i + head_dim / 2
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Qwen3Attention(MultiHeadAttention):
    def __init__(self, cfg: ModelConfig) -> None:
        nn.Module.__init__(self)
        self.n_heads = cfg.n_heads
        self.qkv = nn.Linear(cfg.emb_dim, 3 * cfg.emb_dim, bias=False)
        self.q_norm = RMSNorm(cfg.emb_dim // cfg.n_heads)
        self.k_norm = RMSNorm(cfg.emb_dim // cfg.n_heads)
        self.out_proj = nn.Linear(cfg.emb_dim, cfg.emb_dim, bias=False)
        self.dropout = nn.Dropout(0.0)  # a CPU's fused attention kernel has no dropout
        self.register_buffer("mask", future(0), persistent=False)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        queries, keys, values = self.heads(self.qkv(x), start=cache.length if cache else 0)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        return self.out_proj(self.attend(queries, keys, values).transpose(1, 2).flatten(2))

    def heads(self, qkv: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor]:
        """(b, n, 3 * emb_dim) -> three of (b, n_heads, n, head_dim)"""
        parts = qkv.unflatten(-1, (3, self.n_heads, -1)).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        angles = rope_angles(start, values.shape[2], values.shape[3], qkv.device)
        # Only the queries and keys decide who attends to whom, so only they are turned.
        queries, keys = rotate(self.q_norm(queries), angles), rotate(self.k_norm(keys), angles)
        return queries.to(qkv.dtype), keys.to(qkv.dtype), values


class SwiGLU(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(cfg.emb_dim, WIDENING * cfg.emb_dim, bias=False)
        self.up = nn.Linear(cfg.emb_dim, WIDENING * cfg.emb_dim, bias=False)
        self.down = nn.Linear(WIDENING * cfg.emb_dim, cfg.emb_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))  # silu(x) is x * sigmoid(x)


class Qwen3Block(TransformerBlock):
    def __init__(self, cfg: ModelConfig) -> None:
        nn.Module.__init__(self)
        self.norm1 = RMSNorm(cfg.emb_dim)
        self.att = Qwen3Attention(cfg)
        self.norm2 = RMSNorm(cfg.emb_dim)
        self.ff = SwiGLU(cfg)
        self.drop_shortcut = nn.Dropout(cfg.drop_rate)


class Qwen3Model(GPTModel):
    def __init__(self, cfg: ModelConfig) -> None:
        nn.Module.__init__(self)
        self.cfg = cfg
        self.tok_emb = nn.Embedding(cfg.vocab_size, cfg.emb_dim)
        self.drop_emb = nn.Dropout(cfg.drop_rate)
        self.trf_blocks = nn.ModuleList(Qwen3Block(cfg) for _ in range(cfg.n_layers))
        self.final_norm = RMSNorm(cfg.emb_dim)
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
