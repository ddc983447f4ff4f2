"""A finding, and the faults: where numbers are not computed as the script's author would think."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..precision import DTYPE_NAMES
from .trace import Operator, Trace
from .watching import HALF, Place

AUTOCAST = 'with torch.autocast("{}", torch.bfloat16):  # around model and loss'
STEPS_AHEAD = 10_000  # a 32-bit count is a fault if it would go wrong within so many steps


class Finding(NamedTuple):
    """Its remedy is timed by the switch, in the script's own steps, or by a replay of the forms."""

    kind: str
    place: Place | None
    evidence: str  # "" for a mere suggestion
    fix: str  # the code to put there
    switch: Callable[[bool], object] | None = None
    forms: Callable | None = None  # makes the old form and the new one
    calls: int = 1  # in a step


def between(put: Callable, off: object, on: object) -> Callable[[bool], object]:
    return lambda is_on: put(on if is_on else off)


def tf32(seen: Trace) -> Iterator[Finding]:
    matmuls, fp32, place = seen.matmuls(), seen.matmuls(torch.float32), seen.settings.tf32
    # On a card that has TF32, the switch still serves whatever runs outside an autocast.
    serves_the_rest = seen.hardware.tf32 and seen.settings.autocasts
    if seen.tf32_is_on and matmuls and not fp32 and not serves_the_rest:
        evidence = f"TF32 is on, but none of a step's {len(matmuls)} matmuls is in fp32."
        fix = "Delete the line: it changes nothing."
        yield Finding("dead_tf32", place or matmuls[0].stack.own(), evidence, fix)
    # Convolutions have a switch of their own, which is on from the start.
    share = seen.share_of_flops([op for op in fp32 if "mm" in op.name])
    if seen.hardware.tf32 and not seen.tf32_is_on and share > 0.1:
        # Whoever switches it off has a reason, so then this is only a suggestion.
        evidence = "" if place else f"{share:.0%} of the FLOPs are in fp32, and TF32 is off."
        fix = 'torch.set_float32_matmul_precision("high")'
        switch = between(torch.set_float32_matmul_precision, "highest", "high")
        yield Finding("missing_tf32", place or fp32[0].stack.own(), evidence, fix, switch)


def dead_autocast(seen: Trace) -> Iterator[Finding]:
    device, dtypes = seen.device.type, {op.dtype for op in seen.forward if op.flops}
    for place, (device_type, dtype) in seen.settings.autocasts.items():
        if all(its_device != device for its_device, _ in seen.settings.autocasts.values()):
            evidence = f'This autocast is for "{device_type}", but the weights are on "{device}".'
        elif dtypes and not dtypes & set(HALF):
            evidence = "This autocast lowered no matmul of the forward pass."
        else:
            continue
        share = seen.share_of_flops(seen.matmuls(torch.float32))
        evidence += f" {share:.0%} of the FLOPs are in fp32."
        fix = AUTOCAST.format(device) if seen.hardware.bf16 else instead_of_emulation(seen)
        if dtype in HALF:
            yield Finding("dead_autocast", place, evidence, fix)


def instead_of_emulation(seen: Trace) -> str:
    if seen.hardware.tensor_cores and seen.hardware.fp16:
        return f'Use torch.autocast("{seen.device.type}", torch.float16), and a GradScaler.'
    return "Use plain fp32 on this device."


def emulated_precision(seen: Trace) -> Iterator[Finding]:
    settings = seen.settings
    for dtype, name in DTYPE_NAMES.items():
        matmuls = [] if seen.is_native(dtype) else seen.matmuls(dtype)
        if (share := seen.share_of_flops(matmuls)) > 0.01:
            at = [at for at, how in settings.autocasts.items() if how == (seen.device.type, dtype)]
            cast = settings.cast if matmuls[0].phase == "forward" else None
            place = at[0] if at else cast or matmuls[0].stack.own()
            evidence = f"{share:.0%} of the FLOPs are in {name}, which this device only emulates."
            switch = partial(setattr, settings, "autocast_is_overruled") if at else None
            yield Finding("emulated_precision", place, evidence, instead_of_emulation(seen), switch)


def unscaled_fp16(seen: Trace) -> Iterator[Finding]:
    """Backward starts from 1. If the loss was scaled, by whatever means, it is soon far larger."""
    backward = [op for op in seen.operators if op.phase == "backward"]
    first = next((op for op in backward if op.flops and op.dtype == torch.half), None)
    before = backward[: backward.index(first)] if first else []
    if first and all(abs(op.numbers[-1]) < 8 for op in before if op.numbers):
        evidence = (
            "Backward runs in fp16 with no loss scaling. In one gradient, "
            f"{max(seen.underflows, default=0):.1%} of the entries became zero."
        )
        fix = (
            f'scaler = torch.amp.GradScaler("{seen.device.type}"), and in each step '
            "scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()"
        )
        yield Finding("unscaled_fp16", first.stack.own(), evidence, fix)


def inexact_counts(seen: Trace) -> Iterator[Finding]:
    sums = [op for op in seen.history if len(op.numbers) > 1]
    faults = {op.stack.own(): evidence for op in sums if (evidence := why_inexact(op))}
    fix = "Keep counts in torch.int64 or a Python int, and other sums in fp32."
    return (Finding("inexact_count", place, evidence, fix) for place, evidence in faults.items())


def why_inexact(op: Operator) -> str:
    dtype, (*terms, result) = op.dtype, op.numbers
    if dtype == torch.bool or dtype.itemsize > 4 or dtype.is_complex:
        return ""
    limit = int(2 / torch.finfo(dtype).eps) if dtype.is_floating_point else torch.iinfo(dtype).max
    kept = f"is kept in {DTYPE_NAMES.get(dtype, dtype)}, which counts only to {limit:,}"
    if len(terms) == 1:
        return f"A count {kept}: {terms[0]:,} became {result:,.0f}." if terms[0] > limit else ""
    chain = [op]  # the additions that led to this one
    while len(chain) < 99 and (before := [p for p in chain[-1].parents if len(p.numbers) == 3]):
        chain.append(before[0])
    spans_steps, is_count = chain[-1].step is not op.step, all(term % 1 == 0 for term in terms)
    if dtype.itemsize <= 2:
        is_wrong = is_count and result != sum(terms)
        is_fault = spans_steps or (op.node is None and (is_wrong or len(chain) >= 8))
    else:
        passes_limit = is_count and abs(result) + STEPS_AHEAD * min(map(abs, terms)) > limit
        is_fault = spans_steps and (passes_limit or (result == terms[0] and abs(terms[1]) > 1e-3))
    addition = f"{terms[0]:,.10g} + {terms[1]:,.10g} gave {result:,.10g}"
    return f"A running sum {kept}: {addition}." if is_fault else ""


def lost_updates(seen: Trace, before: dict[Tensor, Tensor]) -> Iterator[Finding]:
    """Compares the 16-bit weights with their samples from before the step that has just ended."""
    stuck, due, frozen = 0.0, 0.0, 0
    groups = (group for optimizer in seen.steps.optimizers for group in optimizer.param_groups)
    for weight in (w for group in groups if group.get("lr", 1) > 0 for w in group["params"]):
        if weight in before and weight.grad is not None and not weight.grad.is_sparse:
            has_gradient = sample(weight.grad) != 0
            still = int(((sample(weight) == before[weight]) & has_gradient).sum())
            count, scale = int(has_gradient.sum()), weight.numel() / max(len(has_gradient), 1)
            stuck, due = stuck + still * scale, due + count * scale
            frozen += count >= 16 and still > 0.9 * count
    if frozen or stuck > 0.05 * due:
        evidence = (
            f"{stuck / due:.1%} of the 16-bit weights with a gradient did not move in an update, "
            f"and {frozen} of {len(before)} tensors hardly changed."
        )
        fix = "Leave the weights in fp32, and lower only the matmuls, with torch.autocast."
        yield Finding("lost_updates", seen.settings.cast or seen.steps.stack.own(), evidence, fix)


def sample(tensor: Tensor) -> Tensor:
    local = tensor.detach()
    values = (local.to_local() if hasattr(local, "to_local") else local).flatten()
    return values[:: len(values) // 20_000 | 1].clone()  # an odd stride meets every column


FAULT_CHECKS = (tf32, dead_autocast, emulated_precision, unscaled_fp16, inexact_counts)
