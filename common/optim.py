"""The size of an update: the learning-rate schedule, clipping and the optimizer."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from .config import RECIPES, RunConfig
from .muon import Muon
from .precision import Precision
from .support.old_names import old_names

LINEAR_DECAY_SHARE = 0.8  # the linear schedule holds its peak, then falls over this much of the run


def learning_rate(step: int, cfg: RunConfig) -> float:
    """A linear warm-up, and then the schedule's decay. Steps count from 1."""
    # AdamW's averages rest on few gradients at first, so start gently.
    if step <= cfg.warmup_steps:
        return cfg.lr * step / cfg.warmup_steps
    # Large steps learn fast, and small ones at the end average out the batches' noise.
    # `progress` goes from 0, just after the warm-up, to 1 at the last step.
    progress = (step - cfg.warmup_steps - 1) / max(cfg.steps - cfg.warmup_steps - 1, 1)
    if cfg.pace:  # --minutes has stretched parts of the schedule, so that the run ends on time
        progress = float(np.interp(step, cfg.pace, np.linspace(0, 1, len(cfg.pace))))
    share_left = {  # 1 gives the peak, cfg.lr, and 0 gives cfg.lr * cfg.final_lr_share
        "constant": 1.0,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": min((1 - progress) / LINEAR_DECAY_SHARE, 1.0),
    }[cfg.schedule or ("cosine" if RECIPES[cfg.recipe].decay_lr else "constant")]
    return cfg.lr * (1 - (1 - cfg.final_lr_share) * (1 - share_left))


def clip_gradients(model: nn.Module, limit: float) -> Tensor:
    """Shrink the whole gradient to a norm of `limit`, so that one odd batch cannot wreck the run.

    Returns the norm that it had. A limit of 0 only measures.
    """
    parameters = list(model.parameters())
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    # On a CPU, skip the scaling if the norm is within the limit. On a GPU, that test would make
    # Python wait.
    if limit and not (norm.is_cpu and norm <= limit):
        nn.utils.clip_grads_with_norm_(parameters, limit, norm)
    return norm


def build_optimizer(model: nn.Module, cfg: RunConfig, precision: Precision) -> torch.optim.AdamW:
    """AdamW, or Muon for the blocks' matrices with AdamW for all the other parameters."""
    recipe = RECIPES[cfg.recipe]
    in_blocks, embeddings, vectors = [], [], []
    for name, parameter in model.named_parameters():
        if parameter.ndim != 2:
            vectors.append(parameter)
        elif name.startswith("trf_blocks"):
            in_blocks.append(parameter)
        else:
            embeddings.append(parameter)
    groups: list[dict] = [
        {"params": in_blocks, "muon": cfg.optimizer == "muon"},
        {"params": embeddings},
        # Gains and biases are too few to overfit, so only the book's recipe decays them.
        {"params": vectors, "weight_decay": cfg.weight_decay if recipe.decay_all else 0.0},
    ]
    options: dict = {
        "lr": cfg.lr,
        "betas": (recipe.beta1, recipe.beta2),
        "weight_decay": cfg.weight_decay,
        "fused": cfg.speedups.fused_optimizer or None,  # one pass over memory instead of several
    }
    if cfg.optimizer == "adamw":
        return torch.optim.AdamW(groups, **options)
    # Muon scales each matrix to a norm of 1 before its matmuls, so even fp16 cannot overflow.
    return Muon(groups, torch.float32 if precision.emulated else precision.dtype, **options)


__getattr__ = old_names("optim")
