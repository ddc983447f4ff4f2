"""The book's GPT, under the book's names, with no speed-up in it. faster.py adds those.

Edit it freely. No speed-up replaces a method that you have changed, and a run records your edits.
In the shapes, b is the number of sequences and n the number of tokens in each.

Four constructors take `speedups`. That is only for programs written against release 0.1.
"""

import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig, Speedups
from .support.old_names import follow_renames, old_names

State = dict[str, Tensor]
# The names of the weights of this model and of qwen3.py's. Any other was added by an edit.
STOCK_WEIGHT = re.compile(
    r"(tok_emb|pos_emb|final_norm)\.(weight|bias)|out_head\.weight|trf_blocks\.\d+\."
    r"(norm[12]|att\.(qkv|[qk]_norm|out_proj)|ff\.(layers\.[02]|gate|up|down))\.(weight|bias)"
)


class LayerNorm(nn.LayerNorm):
    """Inherits `weight` and `bias`, which the book calls scale and shift."""

    def forward(self, x: Tensor) -> Tensor:
        # Give each token's features a mean of 0 and a spread of 1, then a learnt scale and shift.
        centred = x - x.mean(-1, keepdim=True)
        spread = (x.var(-1, correction=0, keepdim=True) + self.eps).sqrt()
        return centred / spread * self.weight + self.bias


class GELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # A smooth ReLU: the gate goes from -1 for very negative x to 1 for very positive x.
        gate = torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        return x * (1 + gate) / 2


class KVCache:
    """One layer's keys and values so far, so that sampling computes each token once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new tokens' keys and values, and return those of all the tokens so far."""
        b, n_heads, n, head_dim = keys.shape
        if self.length == 0:
            self.store = keys.new_empty(2, b, n_heads, self.capacity, head_dim)
        start, self.length = self.length, self.length + n
        self.store[0, :, :, start : self.length] = keys
        self.store[1, :, :, start : self.length] = values
        return self.store[0, :, :, : self.length], self.store[1, :, :, : self.length]


def future_mask(n: int, device: torch.device | None = None) -> Tensor:
    """(n, n): true where the row's token would look ahead to the column's."""
    positions = torch.arange(n, device=device)
    return positions > positions[:, None]


class MultiHeadAttention(nn.Module):
    mask: Tensor

    def __init__(self, cfg: ModelConfig, speedups: Speedups | None = None) -> None:
        super().__init__()
        self.n_heads = cfg.n_heads
        self.qkv = nn.Linear(cfg.emb_dim, 3 * cfg.emb_dim, cfg.qkv_bias)  # W_query, W_key, W_value
        self.out_proj = nn.Linear(cfg.emb_dim, cfg.emb_dim)
        self.dropout = nn.Dropout(cfg.drop_rate)
        self.register_buffer("mask", future_mask(0), persistent=False)  # grows to the longest input
        _as_in_release_0_1(self, speedups)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        # (b, n, 3 * emb_dim) -> three of (b, n_heads, n, head_dim)
        parts = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        context = self.attend(queries, keys, values)
        return self.out_proj(context.transpose(1, 2).flatten(2))  # (b, n, emb_dim)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        n, seen = queries.shape[2], keys.shape[2]  # with a cache, the queries are the last n seen
        scores = queries @ keys.mT / math.sqrt(keys.shape[3])  # (b, n_heads, n, seen)
        # A score of minus infinity becomes a weight of 0, so no token can look ahead.
        scores.masked_fill_(self.causal_mask(seen, scores.device)[-n:], -math.inf)
        return self.dropout(scores.softmax(-1)) @ values

    def causal_mask(self, n: int, device: torch.device) -> Tensor:
        if len(self.mask) < n:
            self.mask = future_mask(n, device)
        return self.mask[:n, :n]


class FeedForward(nn.Module):
    def __init__(self, cfg: ModelConfig, speedups: Speedups | None = None) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(cfg.emb_dim, 4 * cfg.emb_dim),
            nn.GELU() if cfg.exact_gelu else GELU(),
            nn.Linear(4 * cfg.emb_dim, cfg.emb_dim),
        )
        _as_in_release_0_1(self, speedups)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class TransformerBlock(nn.Module):
    def __init__(self, cfg: ModelConfig, speedups: Speedups | None = None) -> None:
        super().__init__()
        self.norm1: nn.Module = LayerNorm(cfg.emb_dim)
        self.att = MultiHeadAttention(cfg)
        self.norm2: nn.Module = LayerNorm(cfg.emb_dim)
        self.ff: nn.Module = FeedForward(cfg)
        self.drop_shortcut = nn.Dropout(cfg.drop_rate)
        _as_in_release_0_1(self, speedups)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        # Each half of the block adds its result to the shortcut, x: (b, n, emb_dim).
        x = x + self.drop_shortcut(self.att(self.norm1(x), cache))
        return x + self.drop_shortcut(self.ff(self.norm2(x)))


class GPTModel(nn.Module):
    speedups = Speedups()  # those that were given to the constructor

    def __init__(self, cfg: ModelConfig | dict, speedups: Speedups | None = None) -> None:
        super().__init__()
        self.cfg = cfg = ModelConfig(**cfg) if isinstance(cfg, dict) else cfg
        self.tok_emb = nn.Embedding(cfg.vocab_size, cfg.emb_dim)
        self.pos_emb = nn.Embedding(cfg.context_length, cfg.emb_dim)
        self.drop_emb = nn.Dropout(cfg.drop_rate)
        self.trf_blocks = nn.ModuleList(TransformerBlock(cfg) for _ in range(cfg.n_layers))
        self.final_norm: nn.Module = LayerNorm(cfg.emb_dim)
        self.out_head = nn.Linear(cfg.emb_dim, cfg.vocab_size, bias=False)
        if cfg.tie_head:
            self.out_head.weight = self.tok_emb.weight
        _as_in_release_0_1(self, speedups)

    def forward(self, in_idx: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits, (b, n, vocab_size). Given targets, (b, n), the mean loss instead.

        With the loss inside the model, a speed-up can treat it and the output layer as one.
        """
        x = self.hidden(in_idx)
        return self.logits(x) if targets is None else self.loss(x, targets)

    def embed(self, in_idx: Tensor, start: int) -> Tensor:
        """`start` is the first token's position. It is 0 unless a cache holds earlier tokens."""
        positions = torch.arange(start, start + in_idx.shape[1], device=in_idx.device)
        return self.tok_emb(in_idx) + self.pos_emb(positions)

    def hidden(self, in_idx: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        """Everything before the output layer: (b, n) -> (b, n, emb_dim)"""
        x = self.drop_emb(self.embed(in_idx, start=caches[0].length if caches else 0))
        for layer, block in enumerate(self.trf_blocks):
            x = block(x, caches[layer] if caches else None)
        return self.final_norm(x)

    def logits(self, x: Tensor) -> Tensor:
        return self.out_head(x)[..., : self.cfg.vocab_size]  # see pad_vocabulary in faster.py

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        # The mean over the tokens. A target of -100 does not count.
        return F.cross_entropy(self.logits(x.flatten(0, 1)), targets.flatten())

    def weights(self) -> State:
        """The state dict, as it is stored."""
        return without_padding(self.state_dict(), self.cfg.vocab_size)


def without_padding(state: State, vocab_size: int) -> State:
    """Drop the unused rows that faster.py adds to make the vocabulary a multiple of 64."""
    for name in ("tok_emb.weight", "out_head.weight"):
        if name in state and len(state[name]) == vocab_size + -vocab_size % 64:
            state[name] = state[name][:vocab_size]
    return state


def stock_parameters(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """A parameter that you add is not among these, so it keeps the value that you gave it."""
    return [(name, p) for name, p in model.named_parameters() if STOCK_WEIGHT.fullmatch(name)]


def init_like_gpt2(model: GPTModel) -> None:
    """PyTorch's default gives embeddings a spread of 1, which drowns what the blocks add."""
    for name, parameter in stock_parameters(model):
        if name.endswith(("out_proj.weight", "layers.2.weight")):
            # These layers add to the shortcut, 2 * n_layers times in all. Starting them smaller
            # keeps the spread of that sum the same however deep the model is.
            nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * model.cfg.n_layers))
        elif parameter.ndim == 2:
            nn.init.normal_(parameter, std=0.02)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)


def _as_in_release_0_1(layer: nn.Module, speedups: Speedups | None) -> None:
    if speedups is not None:
        __getattr__("speed_up")(layer, speedups)


__getattr__ = old_names("model")
follow_renames(__name__, future="future_mask")
