"""The costly lines: patterns in a step's operators, each of which the chapter has a remedy for."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from torch import optim

from .estimates import NO_DROPOUT, attention_forms, layer_forms, loss_forms, wait_forms
from .findings import Evidence, Finding, Switch, megabytes
from .steps import weights_of
from .switches import fuse
from .trace import Operator

LARGE_LOGITS_BYTES, LARGE_VOCABULARY = 4e6, 2000
MASKING = ("masked_fill", "where", "add", "baddbmm")
LAYERS = {  # what a layer written by hand is called, and what torch has for it
    "LayerNorm": "F.layer_norm(x, x.shape[-1:], scale, shift)",
    "RMSNorm": "F.rms_norm(x, x.shape[-1:], scale)",
    "GELU": 'F.gelu(x, approximate="tanh")',
    "exact GELU": "F.gelu(x)",
    "SiLU": "F.silu(x)",
}


def find_costs(seen: Evidence) -> list[Finding]:
    checks = (stored_attention, large_logits, unfused_layers, unfused_optimizers, waits)
    return [finding for check in checks for finding in check(seen)]


def back_to_matmul(op: Operator, size: int) -> list[Operator]:
    """The operators that a tensor of this size went through, from a matmul up to `op`, or []."""
    path = [op]
    while len(path) < 16 and (before := [p for p in path[0].parents if p.shape.numel() == size]):
        path.insert(0, before[0])
        if path[0].flops:
            return path
    return []


def by_line(paths: list[list[Operator]], end: int = 0) -> Iterator[tuple[list[Operator], int]]:
    """For each line, the largest of the paths that start (or end) on it, and how many such
    paths would hold as many numbers as all of them do."""
    groups = defaultdict(list)
    for path in paths:
        groups[path[end].place].append(path)
    for group in groups.values():
        sizes = [max(op.shape.numel() for op in path) for path in group]
        yield group[sizes.index(max(sizes))], round(sum(sizes) / max(*sizes, 1))


def stored_attention(seen: Evidence) -> Iterator[Finding]:
    paths = []
    for op in seen.forward:
        path = back_to_matmul(op, op.input_shapes[0].numel()) if op.name == "bmm" else []
        if any("softmax" in each.name or each.name == "exp" for each in path):
            paths += [path] if path[0].name in ("bmm", "baddbmm") else []
    for path, calls in by_line(paths):
        scores = path[0]
        size = megabytes(scores.shape.numel() * scores.dtype.itemsize)
        evidence = f"Attention stores its scores, {size}, {times(calls)} a step."
        causal = any(op.name.rstrip("_") in MASKING for op in path)
        # On a CPU, dropout multiplies by a mask that was drawn and then divided.
        sources = (p for op in path for parent in op.parents for p in (parent, *parent.parents))
        drops = any(op.name in ("native_dropout", "bernoulli_") for op in sources)
        by_hand = scores.stack.by_hand and all(op.name != "_safe_softmax" for op in path)
        arguments = (", is_causal=True" if causal else "") + (", dropout_p=p" if drops else "")
        fix = f"F.scaled_dot_product_attention(queries, keys, values{arguments})"
        if not by_hand:
            evidence += " torch has no fused kernel for this call."
            fix = NO_DROPOUT if drops else ""
        forms = partial(attention_forms, path, causal, 0.1 if drops else 0.0, by_hand)
        yield Finding("stored_attention", scores.place, evidence, fix, forms=forms, calls=calls)


def large_logits(seen: Evidence) -> Iterator[Finding]:
    paths = []
    for op in seen.forward:
        if op.name == "_log_softmax" and op.shape.numel() * 4 >= LARGE_LOGITS_BYTES:
            head = op  # the targets may be shifted, so follow the largest input whatever its size
            while head.parents and not head.flops:
                head = max(head.parents, key=lambda parent: parent.shape.numel())
            if head.name in ("mm", "addmm") and head.shape[-1] >= LARGE_VOCABULARY:
                paths.append([head, op])
    phases = (op.phase for op in seen.operators if op.flops)
    passes = sum(phase == "backward" for phase, _ in groupby(phases))
    for (head, loss), calls in by_line(paths, end=-1):
        if calls <= passes:  # or it is in chunks already
            size = megabytes(head.shape.numel() * head.dtype.itemsize)
            evidence = f"The loss takes {size} of logits, {head.shape[0]:,} x {head.shape[1]:,}"
            evidence += "." if head.place == loss.place else f", from {head.place}."
            fix = "chunked_cross_entropy(hidden, head.weight, targets)  # copy common/loss.py"
            forms = partial(loss_forms, head)
            yield Finding("large_logits", loss.place, evidence, fix, forms=forms, calls=calls)


def unfused_layers(seen: Evidence) -> Iterator[Finding]:
    """Looks at each unbroken run of small operators that one call of a function made."""

    def call(op: Operator) -> tuple:
        return op.stack.by_hand and not op.flops, op.stack.places[:-1], op.place.function

    kernels = [op for op in seen.forward if op.node is not None]
    runs = [list(run) for (by_hand, *_), run in groupby(kernels, call) if by_hand]
    # An addition at the start is the shortcut that leads into the layer.
    runs = [run[1:] if run[0].name == "add" else run for run in runs if layer_name(run)]
    for run, calls in by_line([] if seen.is_compiled else runs):
        name = layer_name(run)
        evidence = f"{name} is written by hand: {len(run)} operators, {times(calls)} a step."
        fix, forms = LAYERS[name], partial(layer_forms, name, run)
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


def unfused_optimizers(seen: Evidence) -> Iterator[Finding]:
    updating = [op for op in seen.operators if op.phase == "optimizer" and op.bytes_moved]
    if not updating or any(op.stack.compiled_depth for op in updating):
        return
    for optimizer in filter(can_be_fused, seen.optimizers):
        name, count = type(optimizer).__name__, len(weights_of(optimizer))
        evidence = f"{name} is not fused: updating {count} tensors takes {len(updating)} operators."
        place = seen.settings.made_at.get(optimizer) or updating[0].stack.own()
        switch = Switch(partial(fuse, optimizer), True, None)
        yield Finding("unfused_optimizer", place, evidence, f"{name}(..., fused=True)", switch)


def can_be_fused(optimizer: optim.Optimizer) -> bool:
    groups, weights = optimizer.param_groups, weights_of(optimizer)
    has_state = isinstance(optimizer, optim.Adam | optim.SGD) and groups[0].get("momentum") != 0
    is_plain = all(w.is_floating_point() and not getattr(w.grad, "is_sparse", 0) for w in weights)
    return has_state and is_plain and not any(group.get("fused") for group in groups)


def waits(seen: Evidence) -> Iterator[Finding]:
    """A line that waits only now and then, to log, costs little."""
    waiting = [op for op in seen.trace.operators if op.waits]
    for place in dict.fromkeys(op.stack.own() for op in waiting):
        ops = [op for op in seen.operators if op.waits and op.stack.own() == place]
        if not ops or len({op.step for op in waiting if op.stack.own() == place}) < 2:
            continue
        fix = "total += loss.detach(), and read such values only now and then"
        if ops[0].name in ("_to_copy", "copy_") and ops[0].phase in ("data", "forward"):
            fix = "batch.pin_memory().to(device, non_blocking=True)"
        evidence = f"Python waits for the device here, {times(len(ops))} a step."
        yield Finding("waits", place, evidence, fix, forms=wait_forms, calls=len(ops))


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
