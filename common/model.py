"""The book's GPT model, under the book's names."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .config import RECIPES, ModelConfig, RunConfig, Speedups
from .fp8_linear import convert_to_fp8
from .kernels.matmul import onednn_mm
from .layers import KVCache, TransformerBlock, dropout, layer_norm, linear
from .loss import chunked_cross_entropy
from .precision import Precision

State = dict[str, Tensor]
VOCAB_MULTIPLE = 64  # tensor cores work on tiles: 50,257 rows become 50,304
INFERENCE = Speedups(mask_on_the_fly=True, native_layers=True, fused_attention=True)


class GPTModel(nn.Module):
    def __init__(self, cfg: ModelConfig, speedups: Speedups = INFERENCE) -> None:
        super().__init__()
        self.cfg, self.speedups = cfg, speedups
        rows = cfg.vocab_size + (-cfg.vocab_size % VOCAB_MULTIPLE if speedups.pad_vocab else 0)
        self.tok_emb = nn.Embedding(rows if cfg.tie_head else cfg.vocab_size, cfg.emb_dim)
        self.pos_emb = nn.Embedding(cfg.context_length, cfg.emb_dim)
        self.drop_emb = dropout(cfg.drop_rate, speedups)
        self.trf_blocks = nn.ModuleList(
            TransformerBlock(cfg, speedups) for _ in range(cfg.n_layers)
        )
        self.final_norm = layer_norm(cfg.emb_dim, speedups)
        self.out_head = linear(cfg.emb_dim, rows, speedups, bias=False)
        if cfg.tie_head:
            self.out_head.weight = self.tok_emb.weight

    def forward(self, in_idx: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits, (b, num_tokens, vocab_size). Given targets, the mean loss instead.

        With the loss inside the model, torch.compile sees both as one graph.
        """
        x = self.hidden(in_idx)
        if targets is None:
            return self.logits(x)
        x, targets = x.flatten(0, 1), targets.flatten()
        if not self.speedups.chunked_loss:
            return F.cross_entropy(self.logits(x), targets)
        matmul = onednn_mm if self.speedups.onednn else torch.mm
        return chunked_cross_entropy(x, self.out_head.weight, targets, self.cfg.vocab_size, matmul)

    def hidden(self, in_idx: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        """(b, num_tokens) -> (b, num_tokens, emb_dim)"""
        start = caches[0].length if caches else 0
        positions = torch.arange(start, start + in_idx.shape[1], device=in_idx.device)
        x = self.drop_emb(self.tok_emb(in_idx) + self.pos_emb(positions))
        for layer, block in enumerate(self.trf_blocks):
            if self.speedups.activation_checkpointing and self.training:
                x = checkpoint(block, x, use_reentrant=False)  # keep x alone; redo the rest
            else:
                x = block(x, caches[layer] if caches else None)
        return self.final_norm(x)

    def logits(self, x: Tensor) -> Tensor:
        logits = self.out_head(x)
        padded = logits.shape[-1] > self.cfg.vocab_size
        return logits[..., : self.cfg.vocab_size] if padded else logits

    def weights(self) -> State:
        """The state dict without padding: the same whichever speed-ups are on."""
        state = self.state_dict()
        for name in ("tok_emb.weight", "out_head.weight"):
            state[name] = state[name][: self.cfg.vocab_size]
        return state


def build_model(cfg: RunConfig, precision: Precision, weights: State | None = None) -> GPTModel:
    """The model of a run, on the CPU, so that a seed gives the same weights on any device."""
    if weights is None:
        torch.manual_seed(cfg.seed)
        plain = GPTModel(cfg.model)  # unpadded, so that no speed-up changes the random draws
        if RECIPES[cfg.recipe].gpt2_init:
            init_like_gpt2(plain)
        weights = plain.weights()
    return model_from_weights(cfg.model, weights, cfg.speedups, precision)


def model_from_weights(
    cfg: ModelConfig,
    weights: State,
    speedups: Speedups = INFERENCE,
    precision: Precision | None = None,
) -> GPTModel:
    """The model takes the tensors over, so that a large one is never in memory twice."""
    with torch.device("meta"):  # shapes only
        model = GPTModel(cfg, speedups)
    state = {}
    for name, empty in model.state_dict().items():
        padding = len(empty) - len(weights[name])
        state[name] = F.pad(weights[name], (0, 0, 0, padding)) if padding else weights[name]
    model.load_state_dict(state, assign=True)
    if cfg.tie_head:
        model.out_head.weight = model.tok_emb.weight
    if precision is not None and precision.name == "fp8":
        convert_to_fp8(model.trf_blocks, precision.hardware)
    return model


def init_like_gpt2(model: GPTModel) -> None:
    """PyTorch's default gives embeddings a spread of 1, which drowns what the blocks add."""
    for name, parameter in model.named_parameters():
        if name.endswith(("out_proj.weight", "layers.2.weight")):
            # These add to the shortcut, 2 * n_layers times: keep the variance of the sum level.
            nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * model.cfg.n_layers))
        elif parameter.ndim == 2:
            nn.init.normal_(parameter, std=0.02)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)


def expected_shapes(cfg: ModelConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {k: v.shape for k, v in GPTModel(replace(cfg, tie_head=False)).weights().items()}
