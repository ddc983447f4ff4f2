"""What the doctor knows after tracing, and the two things that it makes of that."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..measure.ratio import Ratio
from ..precision import DTYPE_NAMES, Hardware, PrecisionError, detect_hardware
from .trace import Operator, Trace
from .watching import Place, Settings

SAME, ROUNDING, FEWER_BITS = "same results", "changes the rounding", "rounds to fewer bits"
Edits = Sequence[tuple[Place | None, str]]  # the code to put at each place


class Finding(NamedTuple):
    kind: str
    place: Place
    evidence: str
    fix: str  # the code to put there
    forms: Callable | None = None  # given a device, it makes the old and the new form, to be timed
    calls: int = 1  # in a step


class Remedy(NamedTuple):
    name: str
    ratio: Ratio  # the gain of a training step, without evaluations, from this remedy alone
    edits: Edits
    effect: str = ROUNDING  # on the results
    measured: bool = False  # in the script's own steps, and not by a replay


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
