"""Remedies that need no edit to be tried: each is switched on for a step of the script's own."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ..measure.ratio import paired_ratio
from .costs import can_be_fused
from .faults import AUTOCAST, TF32_ON, tf32_would_act
from .findings import FEWER_BITS, ROUNDING, Evidence, Finding, Remedy
from .patches import changed, intercept
from .places import Place, Stack
from .steps import Step
from .timings import Timings

ALLOCATOR_VARIABLES = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=100000000000 python ..."


@dataclass
class Switch:
    name: str
    turn_on: Callable[[], AbstractContextManager]
    edits: list[tuple[Place | None, str]]
    effect: str = ROUNDING
    off: list[Step] = field(default_factory=list)  # the steps timed without it,
    on: list[Step] = field(default_factory=list)  # and with it

    def remedy(self, timings: Timings) -> Remedy | None:
        if (pairs := min(len(self.off), len(self.on))) < 2:
            return None
        steps = self.off[:pairs] + self.on[:pairs]
        seconds = [timings.training_seconds(step) for step in steps]
        if self.name == "unfused_optimizer":  # the rest of the step would add only noise
            updates = [step.seconds["optimizer"] for step in steps]
            rest = median(whole - update for whole, update in zip(seconds, updates, strict=True))
            seconds = [rest + update for update in updates]
        ratio = paired_ratio(seconds[:pairs], seconds[pairs:])
        return Remedy(self.name, ratio, True, self.edits, self.effect)


def find_switches(seen: Evidence, findings: list[Finding], is_alone: bool) -> Iterator[Switch]:
    """The likeliest gains come first, as time may run out. A rank among others is not alone."""

    def edits(kind: str) -> list[tuple[Place | None, str]]:
        return [(finding.place, finding.fix) for finding in findings if finding.kind == kind]

    model, device = seen.trace.model, seen.device.type
    stack = next((op.stack for op in seen.matmuls()), Stack())
    call, emulated = stack.own(stack.module_depth), edits("emulated_precision")
    if emulated and emulated[0][0] in [autocast.place for autocast in seen.autocasts]:
        yield Switch("emulated_precision", without_autocast, emulated)
    if tf32_would_act(seen):
        tf32 = partial(changed, torch.set_float32_matmul_precision, "highest", "high")
        yield Switch("missing_tf32", tf32, [(seen.settings.tf32 or call, TF32_ON)], FEWER_BITS)
    if (
        model is not None
        and seen.hardware.bf16
        and seen.share_of_flops(seen.matmuls(torch.float32)) > 0.9
    ):
        # Not the reader's line, if a library has the loop: no update may be inside an autocast.
        place = Stack(stack.places[: stack.module_depth]).innermost
        code: list = [(place, AUTOCAST.format(device))]
        yield Switch("bf16", partial(called_as, model, in_bf16(model, device)), code, FEWER_BITS)
    if code := edits("unfused_optimizer"):
        optimizers = list(filter(can_be_fused, seen.trace.steps.optimizers))
        yield Switch("unfused_optimizer", partial(fused, optimizers), code)
    # One thread for each processor; or just one, if the matmuls are too small to be worth sharing.
    processors = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = processors if any(op.flops > 1e7 for op in seen.operators) else 1
    if device == "cpu" and is_alone and count != torch.get_num_threads():
        threads = partial(changed, torch.set_num_threads, torch.get_num_threads(), count)
        yield Switch("threads", threads, [(None, f"torch.set_num_threads({count})")])
    if model is not None and is_alone and not seen.is_compiled:
        code = [(call, "model = torch.compile(model)  # before the loop")]
        compiled = torch.compile(model.forward)  # the work is done at its first call
        yield Switch("compile", partial(called_as, model, compiled), code)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """What ALLOCATOR_VARIABLES do. A heap that has grown stays so: this cannot be done in turns."""
    libc, m_trim_threshold, m_mmap_threshold, m_mmap_max = ctypes.CDLL(None), -1, -3, -4
    libc.mallopt(m_mmap_max, 0)
    libc.mallopt(m_trim_threshold, -1)
    try:
        yield
    finally:  # to the values that glibc reaches by itself in a long run
        libc.mallopt(m_mmap_max, 65536)
        libc.mallopt(m_mmap_threshold, 2**25)
        libc.mallopt(m_trim_threshold, 2**26)


def without_autocast() -> AbstractContextManager:
    def enter_disabled(enter: Callable, autocast: Any) -> Any:
        enter(autocast)
        torch.set_autocast_enabled(autocast.device, False)
        return autocast

    return intercept(torch.autocast, "__enter__", enter_disabled)


def fused(optimizers: list[Optimizer]) -> AbstractContextManager:
    def set_fused(is_fused: bool) -> None:
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["fused"] = is_fused or None
            # The fused kernel wants each count of steps beside its weight, and not on the host.
            for weight, state in optimizer.state.items():
                if "step" in state and not optimizer.defaults.get("capturable"):
                    state["step"] = state["step"].to(weight.device if is_fused else "cpu")

    return changed(set_fused, False, True)


def called_as(model: Any, replacement: Callable) -> AbstractContextManager:
    """Uses the slot in which `Module.compile` puts its work. Evaluations run as they did."""
    before = model._compiled_call_impl

    def call(*args: Any, **kwargs: Any) -> Any:
        usual = before or model._call_impl
        return (replacement if torch.is_grad_enabled() else usual)(*args, **kwargs)

    return changed(partial(setattr, model, "_compiled_call_impl"), before, call)


def in_bf16(model: nn.Module, device_type: str) -> Callable:
    usual = model._compiled_call_impl or model._call_impl

    def widen(output: Tensor) -> Tensor:  # as autocast would for the loss
        return output.float() if output.dtype == torch.bfloat16 else output

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, torch.bfloat16):
            return tree_map_only(Tensor, widen, usual(*args, **kwargs))

    return call
