"""Watch one forward and backward pass, and record the dtype that each matmul really received."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..precision import DTYPE_NAMES, Precision
from ..support.shards import is_sharded

# Where each operator has its left-hand matrix; the right-hand one follows it.
MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_scaled_mm": 0, "_linear_pointwise": 0}
MATMULS |= {"addmm_": 1, "baddbmm_": 1, "linear": 0, "matmul": 0}  # whole on MPS, or in inference


def multiplied(name: str, args: Sequence, result: Any) -> tuple[Tensor, int] | None:
    """Of a matmul or attention: its left-hand matrix, and its FLOPs as MFU counts them."""
    if name in MATMULS:
        return args[MATMULS[name]], 2 * result.numel() * args[MATMULS[name]].shape[-1]
    if name == "linear_backward":  # MPS again: (input, grad_output, weight, which are wanted)
        return args[1], sum(args[3][:2]) * 2 * args[1].numel() * args[0].shape[-1]
    if "scaled_dot_product" in name:  # on (b, n_heads, tokens, head_dim)
        (queries, keys), matmuls = (args[1:3], 4) if "backward" in name else (args[:2], 2)
        return queries, matmuls * 2 * queries.numel() * keys.shape[-2]
    return None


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
        if work := multiplied(name, args, result):
            self.flops[self.phase, name, DTYPE_NAMES[work[0].dtype]] += work[1]
        return result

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
        if precision.tf32 and "fp32" in shares:
            text += "; TF32 may act on the fp32 share"
        elif precision.tf32:
            text += "; TF32 is allowed but has no fp32 matmul to act on"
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
            learning = [p for p in model.parameters() if p.requires_grad]
            torch.autograd.grad(loss, learning, allow_unused=True)
    return audit
