"""Remedies that need an edit: time the old form and the new on random tensors of the same shapes.

The old form is the book's, so a reader's own may be somewhat faster or slower.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import fsum
from statistics import fmean, mode

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..loss import chunked_cross_entropy
from ..measure.probe import matmul_rate
from ..measure.ratio import Ratio, paired_ratio
from ..measure.timing import in_turns
from ..model import GELU, LayerNorm, future_mask
from ..qwen3 import RMSNorm
from .findings import Evidence, Finding
from .steps import Seconds, Timings, training_seconds
from .trace import Operator

Forms = tuple[Callable, Callable]  # the old and the new
SECONDS = 3.0  # for each finding
SLOW_SHARE = 0.2  # of the time, from which data or evaluation is worth a finding
NO_DROPOUT = "Pass dropout_p=0.0 to attention."


def find_limit(seen: Evidence, step: Seconds) -> dict:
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


def slow_phases(timings: Timings) -> Iterator[tuple[Finding, Ratio]]:
    """These need no replay: their time was measured, and the remedy takes it away."""
    seconds = timings.mean_step()
    total, line = sum(seconds.values()), {p: mode(at) for p, at in timings.samples.items()}
    if seconds["data"] > max(SLOW_SHARE * total, 0.001):
        evidence = f"A step waits {seconds['data'] * 1e3:,.0f} ms for its data."
        fix = "Prepare it once, or use DataLoader(..., num_workers=4, persistent_workers=True)"
        gain = gain_of_saving(timings.base(), [step["data"] for step in timings.every])
        yield Finding("slow_data", line["data"], evidence, fix), gain
    evaluations = [step["evaluation"] for step in timings.every if step["evaluation"]]
    if seconds["evaluation"] > SLOW_SHARE * total and len(evaluations) > 1:
        every = len(timings.every) / len(evaluations)
        evidence = f"An evaluation of {fmean(evaluations):.2g} s follows every {every:.2g} steps."
        fix = "Evaluate a quarter as often, or on a quarter of the batches."
        gain = gain_of_saving(total, [0.75 * each / every for each in evaluations])
        yield Finding("slow_evaluation", line["evaluation"], evidence, fix), gain


def gain_of_saving(base: float, saved: list[float]) -> Ratio:
    return paired_ratio([base] * len(saved), [max(base - each, base / 50) for each in saved])


def replayed(seen: Evidence, findings: list[Finding], base: float) -> dict[str, Ratio]:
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


def attention_forms(path: list[Operator], causal: bool, dropout: float, is_by_hand: bool) -> Forms:
    (heads, n, head_dim), n_keys = path[0].input_shapes[-2], path[0].shape[-1]
    dtype, softmax_dtype = path[0].dtype, max((op.dtype for op in path), key=lambda d: d.itemsize)
    random = partial(torch.randn, dtype=dtype, requires_grad=True)
    q, k, v = (random(1, heads, rows, head_dim) for rows in (n, n_keys, n_keys))
    mask = future_mask(max(n, n_keys), q.device)[:n, :n_keys]
    torchs = partial(F.scaled_dot_product_attention, q, k, v, dropout_p=dropout, is_causal=causal)

    def by_hand() -> Tensor:
        scores = (q @ k.mT).masked_fill_(mask, -torch.inf) if causal else q @ k.mT
        weights = torch.softmax(scores / head_dim**0.5, dim=-1, dtype=softmax_dtype)
        return F.dropout(weights, dropout).to(dtype) @ v

    return (by_hand, torchs) if is_by_hand else (torchs, partial(torchs, dropout_p=0.0))


def loss_forms(head: Operator) -> Forms:
    (tokens, width), vocabulary = head.input_shapes[-2], head.shape[-1]
    hidden = torch.randn(tokens, width, dtype=head.dtype, requires_grad=True)
    # Small weights, or most probabilities would be so tiny that a CPU takes a slow path for them.
    layer = nn.Linear(width, vocabulary, bias=False, dtype=head.dtype)
    targets = torch.arange(tokens) % vocabulary
    chunked = partial(chunked_cross_entropy, hidden, layer.weight, targets)
    return lambda: F.cross_entropy(layer(hidden).float(), targets), chunked


def layer_forms(name: str, run: list[Operator]) -> Forms:
    largest = max(run, key=lambda op: op.shape.numel())
    x = torch.randn(largest.shape, dtype=largest.dtype, requires_grad=True)
    layers: dict[str, Forms] = {
        "LayerNorm": (LayerNorm(x.size(-1)).to(x), nn.LayerNorm(x.size(-1)).to(x)),
        "RMSNorm": (RMSNorm(x.size(-1)).to(x), nn.RMSNorm(x.size(-1)).to(x)),
        "GELU": (GELU(), nn.GELU("tanh")),
        "exact GELU": (lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)), F.gelu),
        "SiLU": (lambda x: x * torch.sigmoid(x), F.silu),
    }
    return partial(layers[name][0], x), partial(layers[name][1], x)


def wait_forms() -> Forms:
    """The cost of the wait itself. The device may also idle while the host catches up."""
    x = torch.ones(256, 256)
    return lambda: (x @ x).sum().cpu(), lambda: (x @ x).sum()
