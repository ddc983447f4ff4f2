"""Remedies that need no edit to be tried: each is switched on for a step of the script's own."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .findings import Evidence, Finding, Switch

# In the order in which they are tried: the likeliest gains first, as time may run out.
SWITCHED = ("emulated_precision", "missing_tf32", "bf16", "unfused_optimizer", "threads", "compile")
AUTOCAST = 'with torch.autocast("{}", torch.bfloat16):  # around model and loss'
VARIABLES = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=100000000000 python ..."
ALLOCATOR = Finding("allocator", None, "", VARIABLES)


def suggestions(seen: Evidence) -> Iterator[Finding]:
    """Remedies that are worth a try although nothing is wrong."""
    model, device, usual = seen.trace.model, seen.device.type, torch.get_num_threads()
    # One thread for each processor; or just one, if the matmuls are too small to be worth sharing.
    processors = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = processors if any(op.flops > 1e7 for op in seen.operators) else 1
    if device == "cpu" and is_alone() and count != usual:
        switch = Switch(torch.set_num_threads, count, usual)
        yield Finding("threads", None, "", f"torch.set_num_threads({count})", switch)
    if model is None or not seen.matmuls():
        return
    stack = seen.matmuls()[0].stack
    if seen.hardware.bf16 and seen.share_of_flops(seen.matmuls(torch.float32)) > 0.9:
        # Not the reader's line, if a library has the loop: no update may be inside an autocast.
        place, fix = stack.innermost(stack.module_depth), AUTOCAST.format(device)
        yield Finding("bf16", place, "", fix, calling(model, partial(in_bf16, device)))
    if is_alone() and not seen.is_compiled:
        place, fix = (
            stack.own(stack.module_depth),
            "model = torch.compile(model)  # before the loop",
        )
        switch = calling(model, lambda _: torch.compile(model.forward))
        yield Finding("compile", place, "", fix, switch)


def is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def without_autocast() -> Switch:
    def enter_disabled(autocast: Any) -> Any:
        enter(autocast)
        torch.set_autocast_enabled(autocast.device, False)
        return autocast

    enter = torch.autocast.__enter__
    return Switch(partial(setattr, torch.autocast, "__enter__"), enter_disabled, enter)


def fuse(optimizer: torch.optim.Optimizer, fused: bool | None) -> None:
    for group in optimizer.param_groups:
        group["fused"] = fused
    # The fused kernel wants each count of steps beside its weight, and not on the host.
    for weight, state in optimizer.state.items():
        if "step" in state and not optimizer.defaults.get("capturable"):
            state["step"] = state["step"].to(weight.device if fused else "cpu")


def calling(model: Any, wrap: Callable[[Callable], Callable]) -> Switch:
    """Uses the slot in which `Module.compile` puts its work. Evaluations run as they did."""
    usual = model._compiled_call_impl or model._call_impl
    wrapped = cache(lambda: wrap(usual))  # only once it is on: the compiler is slow to load

    def call(*args: Any, **kwargs: Any) -> Any:
        return (wrapped() if torch.is_grad_enabled() else usual)(*args, **kwargs)

    return Switch(partial(setattr, model, "_compiled_call_impl"), call, model._compiled_call_impl)


def in_bf16(device_type: str, forward: Callable) -> Callable:
    def widen(output: Tensor) -> Tensor:  # as autocast would for the loss
        return output.float() if output.dtype == torch.bfloat16 else output

    lowered = torch.autocast(device_type, torch.bfloat16)(forward)
    return lambda *args, **kwargs: tree_map_only(Tensor, widen, lowered(*args, **kwargs))
