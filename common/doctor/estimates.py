"""Remedies that need an edit: time the old form and the new on random tensors of the same shapes.

The old form is the book's, so a reader's own may be somewhat faster or slower.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..loss import chunked_cross_entropy
from ..measure.probe import matmul_rate
from ..measure.ratio import Ratio, paired_ratio
from ..measure.timing import in_turns
from ..model import GELU, LayerNorm, future_mask
from ..qwen3 import RMSNorm
from .findings import ROUNDING, SAME, Evidence, Finding, Remedy
from .steps import Seconds, Timings, training_seconds
from .trace import Operator

Forms = tuple[Callable, Callable]  # the old and the new
SECONDS = 3.0  # for each finding
SLOW_SHARE = 0.2  # of the time, from which data or evaluation is worth a finding
NO_DROPOUT = "Pass dropout_p=0.0 to attention."


def find_limit(seen: Evidence, step: Seconds) -> dict:
    """Sorts a step's time into matmuls, other large operators, data and what is left: overhead."""
    total, matmuls = training_seconds(step), seen.matmuls()
    kernels = [op for op in seen.operators if op.bytes_moved and op.phase != "data"]
    launch = sorted(op.seconds for op in kernels)[len(kernels) // 10]  # that of the smallest ones
    compute = sum(max(op.seconds - launch, 0) for op in matmuls if op.flops > 2e6)
    large = [op for op in kernels if not op.flops and op.bytes_moved > 1e5]
    memory = min(sum(op.seconds - launch for op in large), total - step["data"] - compute)
    parts = {"compute": compute, "memory traffic": memory, "data": step["data"]}
    parts["overhead"] = total - sum(parts.values())
    dtype = matmuls[0].dtype if matmuls[0].dtype.itemsize > 1 else torch.bfloat16
    rate = matmul_rate(torch.mm, seen.device, dtype if seen.is_native(dtype) else torch.float32)
    return {
        "limit": max(parts, key=lambda part: parts[part]),
        "flops_per_second": sum(op.flops for op in matmuls) / total,
        "matmul_flops_per_second": max(rate, *(op.flops / op.seconds for op in matmuls)),
    }


def slow_phases(timings: Timings) -> Iterator[tuple[Finding, Remedy]]:
    """These need no replay: their time was measured, and the remedy takes it away."""

    def slow(phase: str, evidence: str, fix: str, ratio: Ratio) -> tuple[Finding, Remedy]:
        kind, line = f"slow_{phase}", timings.samples[phase].most_common(1)[0][0]
        return Finding(kind, line, evidence, fix), Remedy(kind, ratio, [(line, fix)], SAME)

    seconds = timings.mean_step()
    total = sum(seconds.values())
    if seconds["data"] > max(SLOW_SHARE * total, 0.001):
        evidence = f"A step waits {seconds['data'] * 1e3:,.0f} ms for its data."
        fix = "Prepare it once, or use DataLoader(..., num_workers=4, persistent_workers=True)"
        ratio = gain_of_saving(timings.base(), [step["data"] for step in timings.every])
        yield slow("data", evidence, fix, ratio)
    evaluations = [step["evaluation"] for step in timings.every if step["evaluation"]]
    if seconds["evaluation"] > SLOW_SHARE * total and len(evaluations) > 1:
        every = len(timings.every) / len(evaluations)
        evidence = f"An evaluation of {fmean(evaluations):.2g} s follows every {every:.2g} steps."
        fix = "Evaluate a quarter as often, or on a quarter of the batches."
        ratio = gain_of_saving(total, [0.75 * each / every for each in evaluations])
        yield slow("evaluation", evidence, fix, ratio)


def gain_of_saving(base: float, saved: list[float]) -> Ratio:
    return paired_ratio([base] * len(saved), [max(base - each, base / 50) for each in saved])


def replayed(seen: Evidence, findings: list[Finding], base: float) -> Iterator[Remedy]:
    findings = [finding for finding in findings if finding.forms and finding.fix]
    if seen.is_compiled:  # we cannot replay its kernels
        findings = [finding for finding in findings if finding.kind == "waits"]
    for kind in dict.fromkeys(finding.kind for finding in findings):
        found = [finding for finding in findings if finding.kind == kind]
        with suppress(torch.OutOfMemoryError):  # the script's own tensors are still there
            turns = zip(*(seconds_saved(finding, seen.device) for finding in found), strict=False)
            effect = SAME if kind == "waits" else ROUNDING
            effect = "changes what is learnt" if found[0].fix == NO_DROPOUT else effect
            edits = [(finding.place, finding.fix) for finding in found]
            yield Remedy(kind, gain_of_saving(base, list(map(sum, turns))), edits, effect)


def seconds_saved(finding: Finding, device: torch.device) -> list[float]:
    """In a step, by each of several pairs of turns."""

    def with_backward(forward: Callable) -> None:
        if (output := forward()).requires_grad:
            output.backward(output.detach())

    assert finding.forms
    old, new = (partial(with_backward, form) for form in finding.forms(device))
    return [finding.calls * (a - b) for a, b in in_turns(old, new, device, SECONDS)]


def random(shape: tuple, dtype: torch.dtype, device: torch.device, scale: float = 1) -> Tensor:
    values = scale * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values.to(device, dtype).requires_grad_()


def attention_forms(
    path: list[Operator], causal: bool, dropout: float, is_by_hand: bool, device: torch.device
) -> Forms:
    (heads, n, head_dim), n_keys = path[0].input_shapes[-2], path[0].shape[-1]
    dtype, softmax_dtype = path[0].dtype, max((op.dtype for op in path), key=lambda d: d.itemsize)
    q, k, v = (random((1, heads, rows, head_dim), dtype, device) for rows in (n, n_keys, n_keys))
    mask = future_mask(max(n, n_keys), device)[:n, :n_keys]
    torchs = partial(F.scaled_dot_product_attention, q, k, v, dropout_p=dropout, is_causal=causal)

    def by_hand() -> Tensor:
        scores = (q @ k.mT).masked_fill_(mask, -torch.inf) if causal else q @ k.mT
        weights = torch.softmax(scores / head_dim**0.5, dim=-1, dtype=softmax_dtype)
        return F.dropout(weights, dropout).to(dtype) @ v

    return (by_hand, torchs) if is_by_hand else (torchs, partial(torchs, dropout_p=0.0))


def loss_forms(head: Operator, device: torch.device) -> Forms:
    (tokens, width), vocabulary = head.input_shapes[-2], head.shape[-1]
    hidden = random((tokens, width), head.dtype, device)
    # Scaled, or most probabilities would be so tiny that a CPU takes a slow path for them.
    weight = random((vocabulary, width), head.dtype, device, scale=1 / width)
    targets = torch.arange(tokens, device=device) % vocabulary
    chunked = partial(chunked_cross_entropy, hidden, weight, targets)
    return lambda: F.cross_entropy(F.linear(hidden, weight).float(), targets), chunked


def layer_forms(name: str, run: list[Operator], device: torch.device) -> Forms:
    largest = max(run, key=lambda op: op.shape.numel())
    x, width = random(largest.shape, largest.dtype, device), largest.shape[-1]
    layers: dict[str, Forms] = {
        "LayerNorm": (LayerNorm(width).to(x), nn.LayerNorm(width).to(x)),
        "RMSNorm": (RMSNorm(width).to(x), nn.RMSNorm(width).to(x)),
        "GELU": (GELU(), nn.GELU("tanh")),
        "exact GELU": (lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)), F.gelu),
        "SiLU": (lambda x: x * torch.sigmoid(x), F.silu),
    }
    return partial(layers[name][0], x), partial(layers[name][1], x)


def wait_forms(device: torch.device) -> Forms:
    """The cost of the wait itself. The device may also idle while the host catches up."""
    x = torch.ones(256, 256).to(device)
    return lambda: (x @ x).sum().cpu(), lambda: (x @ x).sum()
