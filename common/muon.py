"""Muon (Jordan et al., 2024) for weight matrices, and AdamW for the rest.

A matrix's gradient is dominated by a few directions. Muon evens out their sizes, so that the rare
ones are learnt too. torch.optim.Muon always does that in bf16, which is slow on most CPUs; here
the caller chooses. This file imports only torch, so you can copy it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
UPDATE_RMS = 0.2  # about that of an AdamW update, so that one learning rate serves both
STACK_ELEMENTS = 2**22  # small matrices go through the matmuls together, up to this size


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Push every singular value towards 1, by five Newton-Schulz steps. Also takes a stack."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if tall else matrix  # keeps x @ x.mT the smaller square
    # Dividing by the norm brings every singular value below 1, where the iteration works.
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).to(dtype)
    x = x.reshape(-1, *x.shape[-2:])  # (matrices, short side, long side)
    for _ in range(5):
        # Each singular value s becomes 3.4445 s - 4.775 s^3 + 2.0315 s^5. No direction changes.
        gram = x @ x.mT  # (matrices, short side, short side)
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return (x.mT if tall else x).reshape(matrix.shape)


class Muon(torch.optim.AdamW):
    """`Muon(model.parameters(), lr=...)` gives every matrix Muon, and the rest AdamW.

    Embeddings and the output layer do better under AdamW. To choose, pass parameter groups, and
    mark those of the other matrices with `"muon": True`.
    """

    def __init__(
        self,
        groups: Iterable,
        dtype: torch.dtype = torch.float32,
        **adamw_options: Any,
    ) -> None:
        super().__init__(groups, **adamw_options)
        self.dtype, self.fewest_in_stack = dtype, 1  # 02 and 03 ask for a matrix for each rank
        if not any("muon" in group for group in self.param_groups):
            for group in self.param_groups:
                group["muon"] = True

    def __getstate__(self) -> dict[str, Any]:
        """torch copies and pickles only the attributes that it knows, so add ours."""
        return super().__getstate__() | {
            "dtype": self.dtype,
            "fewest_in_stack": self.fewest_in_stack,
        }

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        matrices = []
        for group in self.param_groups:
            marked = group["params"] if group.get("muon") else []
            for weights in same_shaped(marked, self.fewest_in_stack):
                self.step_matrices(weights, group["lr"], group["weight_decay"])
                matrices += weights
        gradients = [weight.grad for weight in matrices]
        for weight in matrices:
            weight.grad = None  # AdamW skips a weight that has no gradient
        super().step()
        for weight, gradient in zip(matrices, gradients, strict=True):
            weight.grad = gradient
        return loss

    def step_matrices(self, weights: list[Any], lr: float, weight_decay: float) -> None:
        # In fp16, the scaler tells a fused optimizer of an overflow by a tensor on the device.
        # Asking `if overflowed` would wait for the GPU, so multiply the step by 0 instead.
        overflowed, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        gradients_are_finite = 1.0 if overflowed is None else (overflowed == 0).float()
        directions = []
        for weight in weights:
            gradient = weight.grad if scale is None else weight.grad / scale
            if overflowed is not None:
                gradient = gradient.nan_to_num(0, 0, 0) * gradients_are_finite
            state = self.state[weight]
            if not state:  # AdamW's loader expects a "step" in every state
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            # The momentum is a running average of the gradients. We step along a mix of it and
            # the newest gradient, which is known as Nesterov's momentum.
            state["momentum"].lerp_(gradient, (1 - MOMENTUM) * gradients_are_finite)
            directions.append(gradient.lerp(state["momentum"], MOMENTUM))
        # An orthogonal matrix's entries have an RMS of 1 / sqrt(its longer side). Undo that.
        size = lr * UPDATE_RMS * math.sqrt(max(weights[0].shape))
        for weight, update in zip(weights, self.orthogonalize_each(directions), strict=True):
            weight.mul_(1 - lr * weight_decay * gradients_are_finite)
            weight.sub_(update if overflowed is None else update * gradients_are_finite, alpha=size)

    def orthogonalize_each(self, matrices: list[Tensor]) -> list[Tensor]:
        return list(orthogonalize(torch.stack(matrices), self.dtype))


def same_shaped(parameters: list[Tensor], fewest: int) -> Iterator[list[Tensor]]:
    """The matrices that have a gradient, in lists that can be stacked."""
    by_shape = defaultdict(list)
    for parameter in parameters:
        if parameter.ndim == 2 and parameter.grad is not None:
            by_shape[parameter.shape].append(parameter)
    for shape, matrices in by_shape.items():
        count = max(STACK_ELEMENTS // shape.numel(), fewest)
        yield from (matrices[i : i + count] for i in range(0, len(matrices), count))
