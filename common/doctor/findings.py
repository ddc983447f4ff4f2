"""What the doctor knows after watching, and the two things that it makes of that."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..measure.ratio import Ratio
from ..precision import DTYPE_NAMES, Hardware, PrecisionError, detect_hardware
from .places import Place
from .settings import Autocast, Settings
from .trace import Operator, Trace

SAME, ROUNDING, FEWER_BITS = "same results", "changes the rounding", "rounds to fewer bits"


@dataclass(frozen=True)
class Finding:
    kind: str
    place: Place
    evidence: str
    fix: str  # the code to put there
    operators: list[Operator] = field(default_factory=list)  # those that a replay must imitate
    calls: int = 1  # in a step


@dataclass(frozen=True)
class Remedy:
    """Its gain is that of a training step, without evaluations, from this remedy alone."""

    name: str
    ratio: Ratio
    measured: bool  # in the script's own steps, and not by a replay
    edits: list[tuple[Place | None, str]]
    effect: str  # on the results


@dataclass
class Evidence:
    settings: Settings
    trace: Trace
    tf32_is_on: bool = False
    autocasts: list[Autocast] = field(default_factory=list)

    @cached_property
    def device(self) -> torch.device:
        return self.trace.steps.device

    @cached_property
    def hardware(self) -> Hardware:
        try:
            return detect_hardware(self.device)
        except PrecisionError:  # we cannot tell what an unknown device emulates, so accuse nothing
            return Hardware(self.device.type, str(self.device), bf16=True, fp16=True, fp8=True)

    def is_native(self, dtype: torch.dtype) -> bool:
        return getattr(self.hardware, DTYPE_NAMES.get(dtype, ""), True)

    @cached_property
    def operators(self) -> list[Operator]:
        """Those of the last step that was traced, without its evaluation."""
        traced = [op for op in self.trace.operators if op.phase != "evaluation"]
        last = [op.step for op in traced if op.phase == "optimizer"][-1:]
        return [op for op in traced if op.step in last]

    @cached_property
    def forward(self) -> list[Operator]:
        return [op for op in self.operators if op.phase == "forward" and op.bytes_moved]

    @property
    def is_compiled(self) -> bool:
        return any(op.stack.compiled_depth for op in self.forward)

    def matmuls(self, *dtypes: torch.dtype) -> list[Operator]:
        """With attention and convolutions. The largest of the forward pass comes first."""
        found = [op for op in self.operators if op.flops and (not dtypes or op.dtype in dtypes)]
        return sorted(found, key=lambda op: (op.phase != "forward", -op.flops))

    def share_of_flops(self, operators: list[Operator]) -> float:
        return sum(op.flops for op in operators) / max(sum(op.flops for op in self.operators), 1)


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.2g} MB"
