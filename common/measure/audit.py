"""Watch one forward and backward pass, and record the dtype that each matmul really received."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..precision import DTYPE_NAMES, Precision
from ..support.shards import is_sharded

# Where each operator has its left-hand matrix; the right-hand one follows it.
MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_scaled_mm": 0, "_linear_pointwise": 0}
MATMULS |= {"addmm_": 1, "baddbmm_": 1, "linear": 0}  # MPS keeps `linear` whole


class Audit(TorchDispatchMode):
    """Sits below autocast, so it sees tensors as the kernels do."""

    def __init__(self) -> None:
        super().__init__()
        self.phase = "forward"
        self.flops: Counter[tuple[str, str, str]] = Counter()  # by phase, operator and dtype

    def __torch_dispatch__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = func.__name__.partition(".")[0]
        result = func(*args, **(kwargs or {}))
        if name in MATMULS:
            left = args[MATMULS[name]]
            self._record(name, left, 2 * result.numel() * left.shape[-1])
        elif name == "linear_backward":  # MPS again: (input, grad_output, weight, which are wanted)
            self._record(name, args[1], sum(args[3][:2]) * 2 * args[1].numel() * args[0].shape[-1])
        elif "scaled_dot_product" in name:
            backward = "backward" in name
            queries, keys = args[1:3] if backward else args[:2]  # (b, n_heads, tokens, head_dim)
            matmuls = 4 if backward else 2
            self._record(name, queries, matmuls * 2 * math.prod(queries.shape) * keys.shape[-2])
        return result

    def _record(self, name: str, operand: Tensor, flops: int) -> None:
        self.flops[self.phase, name, DTYPE_NAMES[operand.dtype]] += flops

    def shares(self) -> dict[str, float]:
        """Each dtype's share of all matmul and attention FLOPs, largest first."""
        totals: Counter[str] = Counter()
        for (_, _, dtype), flops in self.flops.items():
            totals[dtype] += flops
        return {dtype: flops / totals.total() for dtype, flops in totals.most_common()}

    def describe(self, precision: Precision) -> str:
        shares = self.shares()
        text = ", ".join(f"{share:.1%} {dtype}" for dtype, share in shares.items())
        text += " of matmul and attention FLOPs, forward and backward"
        if precision.tf32:
            text += (
                "; TF32 may act on the fp32 share"
                if "fp32" in shares
                else "; TF32 is allowed but has no fp32 matmul to act on"
            )
        if DTYPE_NAMES[precision.dtype] not in shares:
            text += f"; WARNING: no matmul ran in {DTYPE_NAMES[precision.dtype]}"
        return text


def audit_step(model: nn.Module, inputs: Tensor, targets: Tensor, precision: Precision) -> Audit:
    """Compiled code would hide its operators, so it runs uncompiled. No weight changes."""
    audit = Audit()
    with torch.compiler.set_stance("force_eager"), audit:
        with precision.autocast():
            loss = model(inputs, targets)
        audit.phase = "backward"
        if is_sharded(model):  # its parameters are not the tensors that were multiplied
            loss.backward()
        else:  # leaves .grad, and so DDP, alone
            torch.autograd.grad(
                loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True
            )
    return audit
