"""The optimizer and the learning-rate schedule."""

import math

import torch
from torch import nn

from .config import RECIPES, RunConfig
from .muon import Muon
from .precision import Precision

FINAL_LR_SHARE = 0.1


def learning_rate(step: int, cfg: RunConfig) -> float:
    """A straight warm-up, then half a cosine down to a tenth. Steps count from 1."""
    if step <= cfg.warmup_steps:
        return cfg.lr * step / cfg.warmup_steps
    if not RECIPES[cfg.recipe].decay_lr:
        return cfg.lr
    progress = (step - cfg.warmup_steps - 1) / max(cfg.steps - cfg.warmup_steps - 1, 1)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return cfg.lr * (FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * cosine)


def build_optimizer(model: nn.Module, cfg: RunConfig, precision: Precision) -> torch.optim.AdamW:
    recipe = RECIPES[cfg.recipe]
    hidden: list[nn.Parameter] = []
    embeddings: list[nn.Parameter] = []
    vectors: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        matrices = hidden if name.startswith("trf_blocks") else embeddings
        (matrices if parameter.ndim == 2 else vectors).append(parameter)
    groups: list[dict] = [
        {"params": hidden, "muon": cfg.optimizer == "muon"},
        {"params": embeddings},
        # Pulling gains and biases towards zero regularises nothing.
        {"params": vectors, "weight_decay": cfg.weight_decay if recipe.decay_all else 0.0},
    ]
    options: dict = {
        "lr": cfg.lr,
        "betas": (0.9, recipe.beta2),
        "weight_decay": cfg.weight_decay,
        "fused": cfg.speedups.fused_optimizer or None,  # one pass over memory instead of several
    }
    if cfg.optimizer == "adamw":
        return torch.optim.AdamW(groups, **options)
    in_bf16 = precision.dtype == torch.bfloat16 and not precision.emulated
    return Muon(groups, torch.bfloat16 if in_bf16 else torch.float32, **options)
