"""What limits a step, which remedies are worth a try, and what they would gain."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from math import fsum
from statistics import fmean, mode
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from ..measure.probe import matmul_rate
from ..measure.ratio import Ratio, paired_ratio
from ..measure.timing import in_turns
from .findings import AUTOCAST, Finding, between
from .steps import Seconds, Timings, training_seconds
from .trace import Trace, widened

SECONDS = 3.0  # for the replay of each finding
SLOW_SHARE = 0.2  # of the time, from which data or evaluation is worth a finding
OVERLAPPING = ({"compile", "unfused_layer"}, {"bf16", "missing_tf32"})  # the same work, saved twice


def find_limit(seen: Trace, step: Seconds) -> dict:
    """Sorts a step's time into its FLOPs at a large matmul's rate, the rest of the large operators'
    time, data, and what is left: overhead."""
    total, matmuls = training_seconds(step), seen.matmuls()
    flops, best = sum(op.flops for op in matmuls), max(op.flops / op.seconds for op in matmuls)
    dtype = matmuls[0].dtype if matmuls[0].dtype.itemsize > 1 else torch.bfloat16
    is_native = seen.is_native(dtype)
    rate = max(best, matmul_rate(torch.mm, seen.device, dtype if is_native else torch.float32))
    kernels = [op for op in seen.operators if op.bytes_moved and op.phase != "data"]
    launch = sorted(op.seconds for op in kernels)[len(kernels) // 10]  # that of the smallest ones
    large = sum(op.seconds - launch for op in kernels if op.bytes_moved > 1e5)
    parts = {"compute": flops / (rate if is_native else best), "data": step["data"]}
    parts["memory traffic"] = min(large, total - step["data"]) - parts["compute"]
    parts["overhead"] = total - sum(parts.values())
    limit = max(parts, key=lambda part: parts[part])
    return {"limit": limit, "flops_per_second": flops / total, "matmul_flops_per_second": rate}


def suggestions(seen: Trace) -> Iterator[Finding]:
    """Remedies that can be switched from outside, and may gain although nothing is wrong."""
    model, device, usual = seen.model, seen.device.type, torch.get_num_threads()
    # One thread for each processor; or just one, if the matmuls are too small to be worth sharing.
    processors = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = processors if any(op.flops > 1e7 for op in seen.operators) else 1
    if device == "cpu" and is_alone() and count != usual:
        switch = between(torch.set_num_threads, usual, count)
        yield Finding("threads", None, "", f"torch.set_num_threads({count})", switch)
    if model is None or not seen.matmuls():
        return
    stack = seen.matmuls()[0].stack
    if seen.hardware.bf16 and seen.share_of_flops(seen.matmuls(torch.float32)) > 0.9:
        # Not the reader's line, if a library has the loop: no update may be inside an autocast.
        place, fix = stack.innermost(stack.module_depth), AUTOCAST.format(device)
        yield Finding("bf16", place, "", fix, calling(model, partial(in_bf16, device)))
    if is_alone() and not seen.is_compiled:
        switch = calling(model, lambda _: torch.compile(model.forward))
        fix = "model = torch.compile(model)  # before the loop"
        yield Finding("compile", stack.own(stack.module_depth), "", fix, switch)


def is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def calling(model: Any, wrap: Callable[[Callable], Callable]) -> Callable[[bool], object]:
    """Uses the slot in which `Module.compile` puts its work. Evaluations run as they did."""
    usual = model._compiled_call_impl or model._call_impl
    wrapped = cache(lambda: wrap(usual))  # only once it is on: the compiler is slow to load

    def call(*args: Any, **kwargs: Any) -> Any:
        return (wrapped() if torch.is_grad_enabled() else usual)(*args, **kwargs)

    return between(partial(setattr, model, "_compiled_call_impl"), model._compiled_call_impl, call)


def in_bf16(device_type: str, forward: Callable) -> Callable:
    """The results come back in fp32, as autocast would give them to the loss."""
    lowered = torch.autocast(device_type, torch.bfloat16)(forward)
    return lambda *args, **kwargs: tree_map(widened, lowered(*args, **kwargs))


def replayed(seen: Trace, findings: list[Finding], base: float) -> dict[str, Ratio]:
    saved: dict[str, list] = defaultdict(list)  # for each line, the seconds saved in each turn
    for kind, _, _, fix, _, forms, calls in findings:
        if forms and fix and (kind == "waits" or not seen.is_compiled):  # it has other kernels
            with suppress(torch.OutOfMemoryError):  # the script's own tensors are still there
                with seen.device:
                    old, new = (partial(with_backward, form) for form in forms())
                turns = in_turns(old, new, seen.device, SECONDS)
                saved[kind].append([calls * (before - after) for before, after in turns])
    sums = {kind: list(map(fsum, zip(*lines, strict=False))) for kind, lines in saved.items()}
    return {kind: gain_of_saving(base, seconds) for kind, seconds in sums.items()}


def with_backward(forward: Callable) -> None:
    if (output := forward()).requires_grad:
        output.backward(output.detach())


def slow_phases(timings: Timings) -> Iterator[tuple[Finding, Ratio]]:
    """These need no replay: their time was measured, and the remedy takes it away."""
    mean, steps = timings.mean_step(), timings.every
    total = sum(mean.values())
    if mean["data"] > max(SLOW_SHARE * total, 0.001):
        evidence = f"A step waits {mean['data'] * 1e3:,.0f} ms for its data."
        fix = "Prepare it once, or use DataLoader(..., num_workers=4, persistent_workers=True)"
        gain = gain_of_saving(timings.base(), [step["data"] for step in steps])
        yield Finding("slow_data", mode(timings.lines["data"]), evidence, fix), gain
    evaluations = [step["evaluation"] for step in steps if step["evaluation"]]
    if mean["evaluation"] > SLOW_SHARE * total and len(evaluations) > 1:
        every = len(steps) / len(evaluations)
        evidence = f"An evaluation of {fmean(evaluations):.2g} s follows every {every:.2g} steps."
        fix = "Evaluate a quarter as often, or on a quarter of the batches."
        gain = gain_of_saving(total, [0.75 * each / every for each in evaluations])
        yield Finding("slow_evaluation", mode(timings.lines["evaluation"]), evidence, fix), gain


def gain_of_saving(base: float, saved: list[float]) -> Ratio:
    return paired_ratio([base] * len(saved), [max(base - each, base / 50) for each in saved])


def best_together(gains: dict[str, Ratio], shares: dict[str, float]) -> dict:
    """The three best. Those that act on the model each shrink what the others left of it."""
    model = (shares["forward"] + shares["backward"]) / (1 - shares["evaluation"])
    names: list[str] = []
    factor, model_left, rest = 1.0, model, 1 - model
    for name, ratio in gains.items():
        if ratio.low <= 1 or len(names) == 3 or any(pair <= {name, *names} for pair in OVERLAPPING):
            continue
        names.append(name)
        saved = 1 - 1 / ratio.gain
        if name in ("allocator", "threads", "slow_evaluation"):
            factor *= ratio.gain
        elif name in ("unfused_optimizer", "slow_data", "waits"):
            rest -= saved
        else:
            model_left *= 1 - saved / max(model, saved)
    return {"names": names, "gain": factor / max(model_left + rest, 0.02)}
