"""Muon (Jordan et al., 2024) for the blocks' matrices, and AdamW for the rest.

A weight matrix's gradient is dominated by a few directions. Muon evens out their sizes, so the
rare ones are learnt too. torch.optim.Muon always does that in bf16, which is slow on most CPUs
and not what --precision fp32 asked for; here the caller chooses.
"""

import math
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
UPDATE_RMS = 0.2  # about that of an AdamW update, so that one learning rate serves both


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Push every singular value towards 1, by five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix  # keeps x @ x.T the smaller square
    x = (x / x.norm().clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.addmm(x, polynomial, x, beta=3.4445)
    return x.T if tall else x


class Muon(torch.optim.AdamW):
    """Groups marked "muon" get Muon. Being one optimizer, it skips an fp16 overflow as one."""

    def __init__(self, groups: list[dict], dtype: torch.dtype, **adamw_options: Any) -> None:
        super().__init__(groups, **adamw_options)
        self.dtype = dtype
        # Fused AdamW tells the scaler "I skip overflows myself". Our half does not.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group.get("muon") else ():
                state = self.state[weight]
                if not state:  # AdamW's loader expects a "step" in every state
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
                update = orthogonalize(weight.grad.lerp(state["momentum"], MOMENTUM), self.dtype)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update, alpha=group["lr"] * UPDATE_RMS * math.sqrt(max(weight.shape)))
                weight.grad = None  # used up: AdamW passes over what has no gradient
        super().step()
