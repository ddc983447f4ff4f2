"""Remedies that need no edit to be tried: each is switched on for a step of the script's own."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..measure.ratio import paired_ratio
from ..support.allocator import keep_freed_memory
from .costs import can_be_fused
from .faults import AUTOCAST, TF32_ON, tf32_would_act
from .findings import FEWER_BITS, ROUNDING, SAME, Edits, Evidence, Finding, Remedy
from .steps import Seconds, training_seconds
from .watching import Stack, intercept


class Switch(NamedTuple):
    name: str
    turn: Callable[[bool], object]  # on or off
    edits: Edits
    effect: str = ROUNDING

    def remedy(self, off: list[Seconds], on: list[Seconds]) -> Remedy:
        """From two or more pairs of steps."""
        steps = off[: len(on)] + on
        seconds = [training_seconds(step) for step in steps]
        if self.name == "unfused_optimizer":  # the rest of the step would add only noise
            rest = median(training_seconds(step) - step["optimizer"] for step in steps)
            seconds = [rest + step["optimizer"] for step in steps]
        ratio = paired_ratio(seconds[: len(on)], seconds[len(on) :])
        return Remedy(self.name, ratio, self.edits, self.effect, measured=True)


VARIABLES = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=100000000000 python ..."
ALLOCATOR = Switch("allocator", keep_freed_memory, [(None, VARIABLES)], SAME)


def find_switches(seen: Evidence, findings: list[Finding], is_alone: bool) -> Iterator[Switch]:
    """The likeliest gains come first, as time may run out. A rank among others is not alone."""

    def edits(kind: str) -> Edits:
        return [(finding.place, finding.fix) for finding in findings if finding.kind == kind]

    model, device = seen.trace.model, seen.device.type
    stack = next((op.stack for op in seen.matmuls()), Stack())
    call, code = stack.own(stack.module_depth), edits("emulated_precision")
    if code and code[0][0] in seen.autocasts:
        yield Switch("emulated_precision", partial(bypass_autocast, ExitStack()), code)
    if tf32_would_act(seen):
        yield Switch("missing_tf32", use_tf32, [(seen.settings.tf32 or call, TF32_ON)], FEWER_BITS)
    is_in_fp32 = seen.share_of_flops(seen.matmuls(torch.float32)) > 0.9
    if model is not None and seen.hardware.bf16 and is_in_fp32:
        # Not the reader's line, if a library has the loop: no update may be inside an autocast.
        code = [(stack.innermost(stack.module_depth), AUTOCAST.format(device))]
        yield Switch("bf16", calling(model, partial(in_bf16, device)), code, FEWER_BITS)
    if code := edits("unfused_optimizer"):
        optimizers = list(filter(can_be_fused, seen.optimizers))
        yield Switch("unfused_optimizer", partial(fuse, optimizers), code)
    # One thread for each processor; or just one, if the matmuls are too small to be worth sharing.
    processors = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = processors if any(op.flops > 1e7 for op in seen.operators) else 1
    if device == "cpu" and is_alone and count != (usual := torch.get_num_threads()):
        code = [(None, f"torch.set_num_threads({count})")]
        yield Switch("threads", lambda on: torch.set_num_threads(count if on else usual), code)
    if model is not None and is_alone and not seen.is_compiled:
        code = [(call, "model = torch.compile(model)  # before the loop")]
        yield Switch("compile", calling(model, lambda _: torch.compile(model.forward)), code)


def bypass_autocast(undo: ExitStack, on: bool) -> None:
    def enter_disabled(enter: Callable, autocast: Any) -> Any:
        enter(autocast)
        torch.set_autocast_enabled(autocast.device, False)
        return autocast

    undo.close()
    if on:
        intercept(undo, torch.autocast, "__enter__", enter_disabled)


def use_tf32(on: bool) -> None:
    torch.set_float32_matmul_precision("high" if on else "highest")


def fuse(optimizers: list[torch.optim.Optimizer], on: bool) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["fused"] = on or None
        # The fused kernel wants each count of steps beside its weight, and not on the host.
        for weight, state in optimizer.state.items():
            if "step" in state and not optimizer.defaults.get("capturable"):
                state["step"] = state["step"].to(weight.device if on else "cpu")


def calling(model: Any, wrap: Callable[[Callable], Callable]) -> Callable[[bool], None]:
    """Uses the slot in which `Module.compile` puts its work. Evaluations run as they did."""
    before = model._compiled_call_impl
    usual = before or model._call_impl
    wrapped = cache(lambda: wrap(usual))  # only once it is on: the compiler is slow to load

    def call(*args: Any, **kwargs: Any) -> Any:
        return (wrapped() if torch.is_grad_enabled() else usual)(*args, **kwargs)

    return lambda on: setattr(model, "_compiled_call_impl", call if on else before)


def in_bf16(device_type: str, forward: Callable) -> Callable:
    def widen(output: Tensor) -> Tensor:  # as autocast would for the loss
        return output.float() if output.dtype == torch.bfloat16 else output

    lowered = torch.autocast(device_type, torch.bfloat16)(forward)
    return lambda *args, **kwargs: tree_map_only(Tensor, widen, lowered(*args, **kwargs))
