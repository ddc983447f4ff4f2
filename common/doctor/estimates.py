"""Remedies that need an edit: time the old form and the new on random tensors of the same shapes.

The old form is the book's, so a reader's own may be somewhat faster or slower.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from ..loss import chunked_cross_entropy
from ..measure.ratio import Ratio, paired_ratio
from ..measure.timing import now
from .costs import has_dropout, is_masked, layer_name
from .findings import ROUNDING, SAME, Evidence, Finding, Remedy
from .timings import Timings

Work = Callable[[], object]
SECONDS, MOST_PAIRS = 3.0, 8  # for each finding
SLOW_SHARE = 0.2  # of the time, from which data or evaluation is worth a finding


def replayed(seen: Evidence, findings: list[Finding], base: float) -> Iterator[Remedy]:
    for kind in FORMS:
        found = [finding for finding in findings if finding.kind == kind and finding.fix]
        if not found or (seen.is_compiled and kind != "waits"):  # we cannot replay its kernels
            continue
        with suppress(torch.OutOfMemoryError):  # the script's own tensors are still there
            turns = zip(*(seconds_saved(finding, seen.device) for finding in found), strict=False)
            effect = SAME if kind == "waits" else ROUNDING
            effect = "changes what is learnt" if "dropout_p=0.0" in found[0].fix else effect
            edits: list = [(finding.place, finding.fix) for finding in found]
            yield Remedy(kind, gain_of_saving(base, list(map(sum, turns))), False, edits, effect)


def slow_phases(timings: Timings) -> Iterator[tuple[Finding, Remedy]]:
    """These need no replay: their time was measured, and the remedy takes it away."""

    def slow(phase: str, evidence: str, fix: str, ratio: Ratio) -> tuple[Finding, Remedy]:
        finding = Finding(f"slow_{phase}", timings.busiest_line(phase), evidence, fix)
        return finding, Remedy(finding.kind, ratio, False, [(finding.place, fix)], SAME)

    seconds, splits = timings.mean_step(), [timings.split(step) for step in timings.every]
    total = sum(seconds.values())
    if seconds["data"] > max(SLOW_SHARE * total, 0.001):
        evidence = f"A step waits {seconds['data'] * 1e3:,.0f} ms for its data."
        fix = "Prepare it once, or use DataLoader(..., num_workers=4, persistent_workers=True)"
        ratio = gain_of_saving(timings.base(), [split["data"] for split in splits])
        yield slow("data", evidence, fix, ratio)
    evaluations = [split["evaluation"] for split in splits if split["evaluation"]]
    if seconds["evaluation"] > SLOW_SHARE * total and len(evaluations) > 1:
        every = len(splits) / len(evaluations)
        evidence = f"An evaluation of {fmean(evaluations):.2g} s follows every {every:.2g} steps."
        fix = "Evaluate a quarter as often, or on a quarter of the batches."
        ratio = gain_of_saving(total, [0.75 * each / every for each in evaluations])
        yield slow("evaluation", evidence, fix, ratio)


def gain_of_saving(base: float, saved: list[float]) -> Ratio:
    return paired_ratio([base] * len(saved), [max(base - each, base / 50) for each in saved])


def seconds_saved(finding: Finding, device: torch.device) -> list[float]:
    """In a step, by each of several pairs of turns."""
    old, new = FORMS[finding.kind](finding, device)
    old(), new()  # the first call of a kernel is slow
    # A short form is repeated, so that a GPU's queue fills as in a real step.
    repeats = min(int(0.01 / timed(old, device)) + 1, 20)
    saved: list[float] = []
    deadline = now(device) + SECONDS
    while len(saved) < 3 or (len(saved) < MOST_PAIRS and now(device) < deadline):
        order = (old, new) if len(saved) % 2 else (new, old)
        seconds = {form: timed(form, device, repeats) for form in order}
        saved.append(finding.calls * (seconds[old] - seconds[new]))
    return saved


def timed(work: Work, device: torch.device, repeats: int = 1) -> float:
    start = now(device)
    for _ in range(repeats):
        work()
    return (now(device) - start) / repeats


def random(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values.to(device, dtype).requires_grad_()


def with_backward(forward: Callable, *inputs: Tensor) -> Work:
    def work() -> None:
        output = forward()
        torch.autograd.grad(output, inputs, output.detach(), allow_unused=True)

    return work


# Each of the rest returns the old form and the new.


def attention(finding: Finding, device: torch.device) -> tuple[Work, Work]:
    path, dtype = finding.operators, finding.operators[0].dtype
    (heads, n_queries, head_dim), n_keys = path[0].input_shapes[-2], path[0].shape[-1]
    lengths = n_queries, n_keys, n_keys
    qkv = queries, keys, values = [random((1, heads, n, head_dim), dtype, device) for n in lengths]
    future_mask = torch.ones(n_queries, n_keys, dtype=torch.bool, device=device).triu(1)
    causal, dropout = is_masked(path), 0.1 if has_dropout(path) else 0.0
    softmax_dtype = max((op.dtype for op in path), key=lambda dtype: dtype.itemsize)

    def by_hand() -> Tensor:
        scores = queries @ keys.mT
        scores = scores.masked_fill_(future_mask, -torch.inf) if causal else scores
        weights = torch.softmax(scores / head_dim**0.5, dim=-1, dtype=softmax_dtype)
        return F.dropout(weights, dropout).to(dtype) @ values

    def torchs(dropout_p: float = dropout) -> Tensor:
        return F.scaled_dot_product_attention(queries, keys, values, None, dropout_p, causal)

    if "dropout_p=0.0" in finding.fix:
        return with_backward(torchs, *qkv), with_backward(partial(torchs, dropout_p=0.0), *qkv)
    return with_backward(by_hand, *qkv), with_backward(torchs, *qkv)


def loss(finding: Finding, device: torch.device) -> tuple[Work, Work]:
    head = finding.operators[0]
    (tokens, width), vocabulary = head.input_shapes[-2], head.shape[-1]
    hidden = random((tokens, width), head.dtype, device)
    # Scaled, or most probabilities would be so tiny that a CPU takes a slow path for them.
    weight = (random((vocabulary, width), head.dtype, device) / width).detach().requires_grad_()
    targets = torch.arange(tokens, device=device) % vocabulary

    def plain() -> Tensor:
        return F.cross_entropy(F.linear(hidden, weight).float(), targets)

    chunked = partial(chunked_cross_entropy, hidden, weight, targets)
    return with_backward(plain, hidden, weight), with_backward(chunked, hidden, weight)


def layer(finding: Finding, device: torch.device) -> tuple[Work, Work]:
    largest = max(finding.operators, key=lambda op: op.shape.numel())
    x = random(largest.shape, largest.dtype, device)
    scale, shift = (random(x.shape[-1:], x.dtype, device) for _ in range(2))

    def normed(x: Tensor, mean_square: Tensor) -> Tensor:
        return scale * (x / torch.sqrt(mean_square + 1e-5))

    old, new = {
        "LayerNorm": (
            lambda: normed(x - x.mean(-1, True), x.var(-1, False, True)) + shift,
            lambda: F.layer_norm(x, x.shape[-1:], scale, shift),
        ),
        "RMSNorm": (
            lambda: normed(x, x.pow(2).mean(-1, True)),
            lambda: F.rms_norm(x, x.shape[-1:], scale),
        ),
        "GELU": (
            lambda: 0.5 * x * (1 + torch.tanh(0.7979 * (x + 0.044715 * x.pow(3)))),
            lambda: F.gelu(x, approximate="tanh"),
        ),
        "exact GELU": (lambda: 0.5 * x * (1 + torch.erf(x / 2**0.5)), lambda: F.gelu(x)),
        "SiLU": (lambda: x * torch.sigmoid(x), lambda: F.silu(x)),
    }[layer_name(finding.operators)]
    return with_backward(old, x, scale, shift), with_backward(new, x, scale, shift)


def wait(finding: Finding, device: torch.device) -> tuple[Work, Work]:
    """The cost of the wait itself. The device may also idle while the host catches up."""
    x = random((256, 256), torch.float32, device).detach()
    return lambda: (x @ x).sum().item(), lambda: (x @ x).sum()


FORMS = {"stored_attention": attention, "large_logits": loss, "unfused_layer": layer, "waits": wait}
