"""The costly lines: patterns in a step's operators, each of which the chapter has a remedy for.

Where the remedy needs an edit, its old and new forms are made on random tensors of the recorded
shapes, to be timed. The old form is the book's, so a reader's own may be somewhat faster or slower.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

from ..loss import chunked_cross_entropy
from ..model import GELU, LayerNorm, future_mask
from ..qwen3 import RMSNorm
from .findings import Finding
from .steps import weights_of
from .trace import Operator, Trace

Forms = tuple[Callable, Callable]  # the old and the new
MANY_LOGITS, LARGE_VOCABULARY = 1e6, 2000
MASKING = ("masked_fill", "where", "add", "baddbmm")
LAYERS: dict[str, tuple] = {  # the code to put there, the old form and the new
    "LayerNorm": ("F.layer_norm(x, x.shape[-1:], scale, shift)", LayerNorm, nn.LayerNorm),
    "RMSNorm": ("F.rms_norm(x, x.shape[-1:], scale)", RMSNorm, nn.RMSNorm),
    "GELU": ('F.gelu(x, approximate="tanh")', GELU(), nn.GELU("tanh")),
    "exact GELU": ("F.gelu(x)", lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)), F.gelu),
    "SiLU": ("F.silu(x)", lambda x: x * torch.sigmoid(x), F.silu),
}


def by_line(paths: list[list[Operator]], end: int = 0) -> Iterator[tuple[list[Operator], int]]:
    """For each line, the largest of the paths that start (or end) on it, and how many such
    paths would hold as many numbers as all of them do."""
    groups = defaultdict(list)
    for path in paths:
        groups[path[end].place].append(path)
    for group in groups.values():
        sizes = [max(op.shape.numel() for op in path) for path in group]
        yield group[sizes.index(max(sizes))], round(sum(sizes) / max(*sizes, 1))


def back_to_matmul(op: Operator) -> list[Operator]:
    """The operators that its largest input went through, from the matmul before it up to itself."""
    path = [op]
    while path[0].parents and not path[0].flops:
        path.insert(0, max(path[0].parents, key=lambda parent: parent.shape.numel()))
    return path


def stored_attention(seen: Trace) -> Iterator[Finding]:
    """A softmax of one batched matmul's result, whose shape goes into another."""
    factors = {op.input_shapes[0] for op in seen.forward if op.name == "bmm"}
    softmaxes = (op for op in seen.forward if op.name in ("_softmax", "_safe_softmax", "exp"))
    paths = [path for path in map(back_to_matmul, softmaxes) if path[0].name in ("bmm", "baddbmm")]
    paths = [path for path in paths if path[0].shape in factors]
    dropped = {op.shape for op in seen.operators if op.name in ("native_dropout", "bernoulli_")}
    for path, calls in by_line(paths):
        scores, softmax = path[0], path[-1]
        causal, drops = any(op.name.rstrip("_") in MASKING for op in path), softmax.shape in dropped
        size = megabytes(scores.shape.numel() * scores.dtype.itemsize)
        evidence = f"Attention stores its scores, {size}, {times(calls)} a step."
        arguments = (", is_causal=True" if causal else "") + (", dropout_p=p" if drops else "")
        fix = f"F.scaled_dot_product_attention(queries, keys, values{arguments})"
        if not scores.stack.by_hand or softmax.name == "_safe_softmax":
            cause = "dropout" if drops else "this call"
            evidence, fix = f"{evidence} torch has no fused kernel for {cause} here.", ""
        forms = partial(attention_forms, path, causal, 0.1 if drops else 0.0)
        yield Finding("stored_attention", scores.place, evidence, fix, forms=forms, calls=calls)


def attention_forms(path: list[Operator], causal: bool, dropout: float) -> Forms:
    (heads, n, head_dim), n_keys = path[0].input_shapes[-2], path[0].shape[-1]
    random = partial(torch.randn, dtype=path[0].dtype, requires_grad=True)
    q, k, v = (random(1, heads, rows, head_dim) for rows in (n, n_keys, n_keys))
    mask = future_mask(max(n, n_keys), q.device)[:n, :n_keys]

    def by_hand() -> Tensor:
        scores = (q @ k.mT).masked_fill_(mask, -torch.inf) if causal else q @ k.mT
        weights = torch.softmax(scores / head_dim**0.5, dim=-1, dtype=path[-1].dtype)
        return F.dropout(weights, dropout).to(v.dtype) @ v

    return by_hand, lambda: F.scaled_dot_product_attention(q, k, v, None, dropout, causal)


def large_logits(seen: Trace) -> Iterator[Finding]:
    paths = [back_to_matmul(op) for op in seen.forward if op.name == "_log_softmax"]
    paths = [path for path in paths if path[0].name in ("mm", "addmm")]
    phases = (op.phase for op in seen.operators if op.flops)
    passes = sum(phase == "backward" for phase, _ in groupby(phases))
    for (head, *_, loss), calls in by_line(paths, end=-1):
        size, forms = megabytes(head.shape.numel() * head.dtype.itemsize), partial(loss_forms, head)
        is_large = head.shape[1] >= LARGE_VOCABULARY and loss.shape.numel() >= MANY_LOGITS
        if is_large and calls <= passes:  # or it is in chunks already
            evidence = f"The loss takes {size} of logits, {head.shape[0]:,} x {head.shape[1]:,}"
            evidence += "." if head.place == loss.place else f", from {head.place}."
            fix = "chunked_cross_entropy(hidden, head.weight, targets)  # copy common/loss.py"
            yield Finding("large_logits", loss.place, evidence, fix, forms=forms, calls=calls)


def loss_forms(head: Operator) -> Forms:
    (tokens, width), vocabulary = head.input_shapes[-2], head.shape[-1]
    hidden = torch.randn(tokens, width, dtype=head.dtype, requires_grad=True)
    # Small weights, or most probabilities would be so tiny that a CPU takes a slow path for them.
    layer = nn.Linear(width, vocabulary, bias=False, dtype=head.dtype)
    targets = torch.arange(tokens) % vocabulary
    chunked = partial(chunked_cross_entropy, hidden, layer.weight, targets)
    return lambda: F.cross_entropy(layer(hidden).float(), targets), chunked


def unfused_layers(seen: Trace) -> Iterator[Finding]:
    """Looks at each unbroken run of small operators that one call of a function made."""

    def call(op: Operator) -> tuple:
        return op.stack.by_hand and not op.flops, op.stack.places[:-1], op.place.function

    kernels = [op for op in seen.forward if op.node is not None and not seen.is_compiled]
    runs = [list(run) for (by_hand, *_), run in groupby(kernels, call) if by_hand]
    # An addition at the start is the shortcut that leads into the layer.
    runs = [run[1:] if run[0].name == "add" else run for run in runs if layer_name(run)]
    for run, calls in by_line(runs):
        name = layer_name(run)
        evidence = f"{name} is written by hand: {len(run)} operators, {times(calls)} a step."
        fix, forms = LAYERS[name][0], partial(layer_forms, run, *LAYERS[name][1:])
        yield Finding("unfused_layer", run[0].place, evidence, fix, forms=forms, calls=calls)


def layer_name(run: list[Operator]) -> str:
    names = {op.name for op in run}
    takes_root = names & {"sqrt", "rsqrt", "std"} or ("pow" in names and "var" in names)
    if takes_root and names & {"mean", "var", "std", "var_mean"} and names & {"mul", "div"}:
        over_features = any(op.shape[-1:] == (1,) and len(op.shape) > 1 for op in run)
        return ("LayerNorm" if "sub" in names else "RMSNorm") if over_features else ""
    if {"mul", "add"} <= names and names & {"tanh", "erf"} and "sigmoid" not in names:
        return "" if len(run) < 5 else "GELU" if "tanh" in names else "exact GELU"
    for op in run:  # x * sigmoid(x), and not a gate that multiplies something else
        gates = [parent for parent in op.parents if parent.name == "sigmoid"]
        if op.name == "mul" and gates and set(gates[0].parents) & set(op.parents):
            return "SiLU"
    return ""


def layer_forms(run: list[Operator], *forms: Callable) -> Forms:
    largest = max(run, key=lambda op: op.shape.numel())
    x = torch.randn(largest.shape, dtype=largest.dtype, requires_grad=True)
    old, new = (form(x.size(-1)).to(x) if isinstance(form, type) else form for form in forms)
    return partial(old, x), partial(new, x)


def unfused_optimizers(seen: Trace) -> Iterator[Finding]:
    updating = [op for op in seen.operators if op.phase == "optimizer" and op.bytes_moved]
    if not updating or any(op.stack.compiled_depth for op in updating):
        return
    for optimizer in filter(can_be_fused, seen.steps.optimizers):
        name, count = type(optimizer).__name__, len(weights_of(optimizer))
        evidence = f"{name} is not fused: updating {count} tensors takes {len(updating)} operators."
        place = seen.settings.made_at.get(optimizer) or updating[0].stack.own()
        fix = f"{name}(..., fused=True)"
        yield Finding("unfused_optimizer", place, evidence, fix, partial(fuse, optimizer))


def can_be_fused(optimizer: optim.Optimizer) -> bool:
    groups, weights = optimizer.param_groups, weights_of(optimizer)
    has_state = isinstance(optimizer, optim.Adam | optim.SGD) and groups[0].get("momentum") != 0
    is_plain = all(w.is_floating_point() and not getattr(w.grad, "is_sparse", 0) for w in weights)
    return has_state and is_plain and not any(group.get("fused") for group in groups)


def fuse(optimizer: optim.Optimizer, is_on: bool) -> None:
    for group in optimizer.param_groups:
        group["fused"] = is_on or None
    # The fused kernel wants each count of steps beside its weight, and not on the host.
    for weight, state in optimizer.state.items():
        if "step" in state and not optimizer.defaults.get("capturable"):
            state["step"] = state["step"].to(weight.device if is_on else "cpu")


def waits(seen: Trace) -> Iterator[Finding]:
    """A line that waits only now and then, to log, costs little."""
    earlier = {op.stack.own() for op in seen.history if op.waits and op.step is not seen.steps.last}
    waiting = [op for op in seen.operators if op.waits and op.stack.own() in earlier]
    for place, calls in Counter(op.stack.own() for op in waiting).items():
        op = next(op for op in waiting if op.stack.own() == place)
        fix = "total += loss.detach(), and read such values only now and then"
        if op.name in ("_to_copy", "copy_") and op.phase in ("data", "forward"):
            fix = "batch.pin_memory().to(device, non_blocking=True)"
        evidence = f"Python waits for the device here, {times(calls)} a step."
        yield Finding("waits", place, evidence, fix, forms=wait_forms, calls=calls)


def wait_forms() -> Forms:
    """The cost of the wait itself. The device may also idle while the host catches up."""
    x = torch.ones(256, 256)
    return lambda: (x @ x).sum().cpu(), lambda: (x @ x).sum()


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.2g} MB"


COST_CHECKS = (stored_attention, large_logits, unfused_layers, unfused_optimizers, waits)
