"""Model FLOP utilisation (MFU): the share of a device's matmul speed that training uses."""

import re
from dataclasses import replace
from functools import cache

from ..building.architectures import meta_model
from ..config import ModelConfig, RunConfig
from ..copying import mean_window
from ..model import GPTModel, without_padding
from ..precision import Precision
from ..text.dataset import Dataset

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
    return _counts(cfg)[1]


def count_parameters(cfg: ModelConfig) -> int:
    """Of the model that this config builds, with any edits to its file."""
    return _counts(cfg)[0]


@cache
def _counts(cfg: ModelConfig) -> tuple[int, int]:
    model = meta_model(cfg)
    in_blocks = sum(p.numel() for p in model.trf_blocks.parameters() if p.ndim == 2)
    return parameters_of(model), in_blocks


def parameters_of(model: GPTModel) -> int:
    """Without the rows that pad the vocabulary."""
    parameters: dict = dict(model.named_parameters())
    return sum(p.numel() for p in without_padding(parameters, model.cfg.vocab_size).values())


def adapter_weights(cfg: ModelConfig) -> int:
    return count_parameters(cfg) - count_parameters(replace(cfg, lora_rank=0))


def flops_per_token(cfg: ModelConfig, context_length: int, scored_share: float = 1) -> int:
    """Forward and backward: 6 for each weight in a matmul, plus attention over the whole window.

    A frozen weight costs 4, as it gets no gradient. Only scored tokens need the output layer.
    """
    in_matmuls = block_matrix_weights(cfg) + round(scored_share * cfg.vocab_size * cfg.emb_dim)
    learning = adapter_weights(cfg) or in_matmuls
    attention = 12 * cfg.n_layers * cfg.n_heads * cfg.head_size * context_length
    return 4 * in_matmuls + 2 * learning + attention


def flops_per_step(cfg: RunConfig, dataset: Dataset) -> float:
    """On average, as records and windows may differ in length."""
    tokens = dataset.lengths(cfg.context_length)[0]
    window = mean_window(cfg.context_length) if cfg.teach_copying else round(tokens)
    return cfg.batch_size * tokens * flops_per_token(cfg.model, window, dataset.scored_share)


def known_peak(precision: Precision) -> float | None:
    """FLOPs a second, only where both the card and the dtype are in the table."""
    if precision.name not in ("bf16", "fp16") or precision.emulated:
        return None
    for pattern, teraflops in KNOWN_PEAKS.items():
        if precision.hardware.backend == "nvidia" and re.search(pattern, precision.hardware.name):
            return teraflops * 1e12
    return None
