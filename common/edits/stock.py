"""Replace a layer's method with a faster one, but only where the layer is known to be stock.

Equal outputs on sample inputs would prove nothing: an edit may act only in training, only in
backward, only on long inputs or only after some steps. So we look at what the code is.

    python -m common.edits.stock    declares the lesson files, as they are now, to be stock
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from types import MethodType
from typing import Any

from torch import nn

from . import fingerprints
from .fingerprints import class_members, edit_fingerprint, is_library_code

Kinds = type | tuple[type, ...]
STOCK_TORCH_LAYERS = "Linear Float8Linear Embedding Dropout GELU Sequential ModuleList"
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@dataclass
class Swap:
    """What became of one speed-up on one layer. Each layer keeps a list of these."""

    speedup: str
    left_off_because: str
    method: str = ""
    faster: Callable | None = None  # what is called in place of that method
    runs: Callable | None = None  # what does its work, and is named in the report
    why_not: Callable[[Any], str] | None = None


def replace_method(
    model: nn.Module,
    kind: type,
    method: str,
    faster: Callable,
    speedup: str,
    skips: Mapping[str, Kinds] | None = None,
    unless: Callable[[Any], str] = lambda layer: "",
    *,
    runs: Callable | None = None,
) -> None:
    """In each stock layer of that `kind`, make `layer.method(...)` call `faster(layer, ...)`.

    `skips` names the inner layers that `faster` passes over or runs twice, with the kind that each
    must be. `unless` can give a further reason to leave a layer alone. `runs` is the function to
    name in the report, if that is not `faster` itself.
    """

    def why_not(layer: nn.Module) -> str:
        return why_not_stock(layer, kind, method) or why_parts_differ(layer, skips) or unless(layer)

    for layer in (layer for layer in model.modules() if isinstance(layer, kind)):
        reason = why_not(layer)
        for swap in [] if reason else acting_swaps(layer):
            is_called = swap.method in (method, *getattr(kind, method).__code__.co_names)
            if is_called and edit_fingerprint(swap.runs):
                reason = f"what stands in for its {swap.method} was edited"
        if not reason:
            vars(layer)[method] = MethodType(faster, layer)
        swaps_of(layer).append(Swap(speedup, reason, method, faster, runs or faster, why_not))


def note_left_off(layer: nn.Module, speedup: str, reason: str) -> None:
    swaps_of(layer).append(Swap(speedup, reason))


def note_acting(layer: nn.Module, speedup: str) -> None:
    """For a speed-up that replaces no method."""
    note_left_off(layer, speedup, "")


def swaps_of(layer: nn.Module) -> list[Swap]:
    return vars(layer).setdefault("_swaps", [])


def acting_swaps(layer: nn.Module) -> list[Swap]:
    """Those whose function runs as one of the layer's methods."""
    running = [getattr(value, "__func__", None) for value in vars(layer).values()]
    return [swap for swap in swaps_of(layer) if swap.faster and swap.faster in running]


def undo_outdated_swaps(model: nn.Module) -> None:
    """For a script that edits the model after it has applied the speed-ups, and before training."""
    for layer in model.modules():
        for swap in swaps_of(layer):
            if swap.why_not and not swap.left_off_because:
                swap.left_off_because = swap.why_not(layer)
                if swap.left_off_because and swap in acting_swaps(layer):
                    del vars(layer)[swap.method]


def stand_in(layer: nn.Module, method: str) -> Callable | None:
    """The faster function that runs as this method, if one of ours does."""
    return next((swap.faster for swap in acting_swaps(layer) if swap.method == method), None)


def why_not_stock(layer: nn.Module, kind: type, method: str, apart_from: str = "") -> str:
    """Why this layer's `method` may differ from `kind`'s. Edits to `apart_from` do not count."""
    if _hooks_of(layer):
        return "it has a hook"
    edited = [name.rpartition(".")[2] for name in own_edits(layer) | class_edits(type(layer))]
    if getattr(type(layer), method) is not getattr(kind, method):
        edited.append(method)
    edited = [name for name in edited if name != apart_from]
    return f"its {method if method in edited else edited[-1]} was edited" if edited else ""


def why_parts_differ(layer: nn.Module, parts: Mapping[str, Kinds] | None) -> str:
    inside = dict(layer.named_modules(remove_duplicate=False))
    for path, kinds in (parts or {}).items():
        part, allowed = inside.get(path), kinds if isinstance(kinds, tuple) else (kinds,)
        kind = next((kind for kind in allowed if isinstance(part, kind)), None)
        if part is None or kind is None or why_not_stock(part, kind, "forward"):
            return f"its {path} was edited"
    return ""


def why_edited(module: nn.Module) -> str:
    """Why we cannot be sure what this module does if it is run twice, replayed or given a cache."""
    edited_kinds = {kind for kind in set(map(type, module.modules())) if class_edits(kind)}
    for path, layer in module.named_modules():
        kind = type(layer)
        # torch's own layers can be anything, such as a convolution over the tokens.
        foreign = is_library_code(kind) and kind.__name__ not in STOCK_TORCH_LAYERS.split()
        foreign = foreign and not (kind is nn.Identity and path.endswith(("q_norm", "k_norm")))
        if kind in edited_kinds or foreign or own_edits(layer):
            return f"its {path} was edited" if path else "it was edited"
    return ""


def class_edits(kind: type) -> dict[str, str]:
    """The fingerprint of each method of a layer's class that is not stock."""
    methods = {name: part for name, part in class_members(kind).items() if callable(part)}
    marks = {name: edit_fingerprint(method, name) for name, method in methods.items()}
    return {name.split()[-1]: mark for name, mark in marks.items() if mark}


def own_edits(layer: nn.Module) -> dict[str, str]:
    """The fingerprints of this very object's hooks, and of the methods that a reader gave it."""
    ours = [swap.method for swap in acting_swaps(layer)]
    return {
        name: edit_fingerprint(value) or "torch"
        for name, value in vars(layer).items()
        if callable(value) and name not in ours and not _is_plumbing(value)
    } | {f"hook {n}": edit_fingerprint(hook) for n, hook in enumerate(_hooks_of(layer), 1)}


def _hooks_of(layer: nn.Module) -> list[Callable]:
    tables = [getattr(layer, kind) | getattr(nn.modules.module, f"_global{kind}") for kind in HOOKS]
    return [hook for table in tables for hook in table.values() if not _is_plumbing(hook)]


def _is_plumbing(code: Callable) -> bool:
    """What sharding and the compiler attach to a layer changes nothing that it computes."""
    scope = getattr(getattr(code, "__func__", code), "__globals__", {})
    return scope.get("__name__", "").startswith(("torch.distributed.", "torch._dynamo."))


def current_table() -> dict[str, list[str]]:
    """What stock.json would hold if the lesson, as it is now, were declared to be stock."""
    book, table = import_module("llms_from_scratch.ch04"), defaultdict(set)
    parts = [(name, part) for _, name, part in fingerprints.lesson_parts()]
    for name, part in parts + [(name, getattr(book, name)) for name in fingerprints.BOOK]:
        for its_name, mark in fingerprints.marks_of(part, name, []):
            table[its_name].add(mark)
    return {name: sorted(marks) for name, marks in sorted(table.items()) if any(marks)}


if __name__ == "__main__":
    fingerprints.TABLE.write_text(json.dumps(current_table()).replace("], ", "],\n") + "\n")
