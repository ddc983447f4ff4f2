"""Model FLOP utilisation (MFU): the share of a device's matmul speed that training uses."""

import re

from ..config import ModelConfig
from ..model import GPTModel
from ..precision import Precision
from ..qwen3 import WIDENING

# Dense 16-bit TFLOP/s with fp32 accumulation. docs/performance.md gives the sources.
KNOWN_PEAKS = {
    r"\bT4\b": 65,
    r"V100-SXM": 125,
    r"\bA100\b(?!.*MIG)": 312,
    r"\bL4\b": 121,
    r"RTX 3090$": 71,
    r"RTX 4090$": 165.2,
    r"RTX 5090$": 209.5,
    r"H100 PCIe$": 756,
    r"H100 (80GB HBM3|SXM\S*)$": 989,
    r"H200$": 989,
}


def block_matrix_weights(cfg: ModelConfig) -> int:
    """Attention has four width x width matrices, and the feed-forward layer eight or nine more."""
    return cfg.n_layers * (4 + (3 * WIDENING if cfg.arch == "qwen3" else 8)) * cfg.emb_dim**2


def count_parameters(cfg: ModelConfig) -> int:
    """Of the stock model. A run's report counts the model itself, in case it was edited."""
    width = cfg.emb_dim
    if cfg.arch == "qwen3":
        vectors, others = 2 * width + 2 * width // cfg.n_heads, width
    else:
        vectors, others = (13 if cfg.qkv_bias else 10) * width, (cfg.context_length + 2) * width
    tables = (1 if cfg.tie_head else 2) * cfg.vocab_size * width
    return block_matrix_weights(cfg) + cfg.n_layers * vectors + tables + others


def parameters_of(model: GPTModel) -> int:
    spare_rows = len(model.out_head.weight) - model.cfg.vocab_size
    return sum(p.numel() for p in model.parameters()) - spare_rows * model.cfg.emb_dim


def flops_per_token(cfg: ModelConfig, context_length: int) -> int:
    """Forward and backward: 6 for each weight in a matmul, plus attention over the whole window."""
    matmul_weights = block_matrix_weights(cfg) + cfg.vocab_size * cfg.emb_dim
    return 6 * matmul_weights + 12 * cfg.n_layers * cfg.emb_dim * context_length


def known_peak(precision: Precision) -> float | None:
    """FLOPs a second, only where both the card and the dtype are in the table."""
    if precision.name not in ("bf16", "fp16") or precision.emulated:
        return None
    for pattern, teraflops in KNOWN_PEAKS.items():
        if precision.hardware.backend == "nvidia" and re.search(pattern, precision.hardware.name):
            return teraflops * 1e12
    return None
