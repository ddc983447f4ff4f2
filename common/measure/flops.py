"""Model FLOP utilisation (MFU): the share of a device's matmul speed that training uses."""

import re

from ..config import ModelConfig
from ..precision import Precision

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
}


def count_parameters(cfg: ModelConfig) -> int:
    width = cfg.emb_dim
    block = 12 * width**2 + (13 if cfg.qkv_bias else 10) * width
    tables = (1 if cfg.tie_head else 2) * cfg.vocab_size + cfg.context_length
    return cfg.n_layers * block + (tables + 2) * width


def flops_per_token(cfg: ModelConfig, context_length: int) -> int:
    """Forward and backward: 6 for each weight in a matmul, plus attention over the whole window."""
    matmul_weights = 12 * cfg.n_layers * cfg.emb_dim**2 + cfg.vocab_size * cfg.emb_dim
    return 6 * matmul_weights + 12 * cfg.n_layers * cfg.emb_dim * context_length


def known_peak(precision: Precision) -> float | None:
    """FLOPs a second, only where both the card and the dtype are in the table."""
    if precision.name not in ("bf16", "fp16") or precision.emulated:
        return None
    for pattern, teraflops in KNOWN_PEAKS.items():
        if precision.hardware.backend == "nvidia" and re.search(pattern, precision.hardware.name):
            return teraflops * 1e12
    return None
