"""What the doctor knows after tracing, and what it makes of that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..precision import DTYPE_NAMES, Hardware, PrecisionError, detect_hardware
from .trace import Operator, Trace
from .watching import Place, Settings


class Switch(NamedTuple):
    put: Callable  # is given one of the two values
    on: Any
    off: Any


class Finding(NamedTuple):
    """Its remedy is timed by the switch, in the script's own steps, or by a replay of the forms."""

    kind: str
    place: Place | None
    evidence: str  # "" for a mere suggestion
    fix: str  # the code to put there
    switch: Switch | None = None
    forms: Callable | None = None  # makes the old form and the new one
    calls: int = 1  # in a step


class Evidence:
    def __init__(self, trace: Trace, settings: Settings) -> None:
        self.trace, self.settings, self.autocasts = trace, settings, dict(settings.autocasts)
        self.device, self.optimizers = trace.steps.device, trace.steps.optimizers
        self.tf32_is_on = torch.backends.cuda.matmul.fp32_precision == "tf32"  # others may raise
        try:
            self.hardware = detect_hardware(self.device)
        except PrecisionError:  # we cannot tell what an unknown device emulates, so accuse nothing
            native: dict = dict.fromkeys(("bf16", "fp16", "fp8"), True)
            self.hardware = Hardware(self.device.type, str(self.device), **native)
        # The operators of the last step that was traced, without its evaluation.
        last = [op.step for op in trace.operators if op.phase == "optimizer"][-1:]
        self.operators = [o for o in trace.operators if o.step in last and o.phase != "evaluation"]
        self.forward = [op for op in self.operators if op.phase == "forward" and op.bytes_moved]
        self.is_compiled = any(op.stack.compiled_depth for op in self.forward)

    def is_native(self, dtype: torch.dtype) -> bool:
        return getattr(self.hardware, DTYPE_NAMES.get(dtype, ""), True)

    def matmuls(self, *dtypes: torch.dtype) -> list[Operator]:
        """With attention and convolutions. The largest of the forward pass comes first."""
        found = [op for op in self.operators if op.flops and (not dtypes or op.dtype in dtypes)]
        return sorted(found, key=lambda op: (op.phase != "forward", -op.flops))

    def share_of_flops(self, operators: list[Operator]) -> float:
        return sum(op.flops for op in operators) / max(sum(op.flops for op in self.operators), 1)


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.2g} MB"
