"""The report's rows about a reader's edits, the speed-ups that these rule out, and what runs."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ..faster import VOCAB_MULTIPLE
from ..lora import is_adapter
from ..model import STOCK_WEIGHT, GPTModel
from .record import Edits, some_parts
from .stock import acting_swaps, swaps_of

PASSES_OVER = {  # a function, and the inner layers' methods whose work it does itself
    "fused_attend": {"": "causal_mask"},
    "blockwise_attend": {"": "causal_mask"},
    "fused_feed_forward": {"layers.1": "forward"},
}


def speedups_in(model: GPTModel) -> set[str]:
    """Those that act on at least one layer, read from the model itself."""
    swaps = [swap for layer in model.modules() for swap in swaps_of(layer)]
    found = {swap.speedup for swap in swaps if not swap.left_off_because}
    if all(swap.speedup != "pad_vocab" for swap in swaps):
        found |= {"pad_vocab"} if len(model.out_head.weight) % VOCAB_MULTIPLE == 0 else set()
    return found


def edit_rows(model: GPTModel, edits: Edits) -> list[tuple[str, str]]:
    own = vars(model).get("_own_weights", ())
    sizes = {
        name: p.numel()
        for name, p in model.named_parameters()
        if name not in own and not is_adapter(name)
    }
    added = {name: size for name, size in sizes.items() if not STOCK_WEIGHT.fullmatch(name)}
    # What lies inside a new layer goes without saying.
    inside = tuple(name.replace(" (layer)", ".") for name in edits.layers if "(layer)" in name)
    names = [name for name in edits.of_the_model | edits.training if not name.startswith(inside)]
    return [
        ("Edits", _by_block(names)),
        ("Added", f"{sum(added.values()):,} parameters: {_by_block(added)}" if added else ""),
    ]


def kernel_rows(model: nn.Module) -> list[tuple[str, str]]:
    """Each function that runs in place of a plain method, with its file."""
    library, rows = Path(__file__).resolve().parents[1], []
    passed_over: set[tuple[nn.Module, str]] = set()
    swaps = [(layer, swap) for layer in model.modules() for swap in acting_swaps(layer)]
    for layer, swap in sorted(swaps, key=lambda pair: pair[1].method == "causal_mask"):
        if (layer, swap.method) in passed_over:
            continue
        function: Any = swap.runs
        while isinstance(function, partial):
            function = function.func
        function = inspect.unwrap(function if inspect.isroutine(function) else type(function))
        for path, method in PASSES_OVER.get(function.__name__, {}).items():
            passed_over.add((layer.get_submodule(path), method))
        code = getattr(function, "__code__", None)
        file = Path(code.co_filename).resolve() if code else Path(str(function.__module__))
        place = file.relative_to(library).as_posix() if library in file.parents else file.name
        rows.append(f"{swap.speedup.replace('_', '-')}: {function.__name__} in {place}")
    return [("Runs", text) for text in dict.fromkeys(rows)]


def left_off_rows(model: GPTModel, acting_nowhere: set[str]) -> list[tuple[str, str]]:
    places, explained = defaultdict(list), set()
    for path, layer in model.named_modules():
        acting = {swap.speedup for swap in swaps_of(layer) if not swap.left_off_because}
        reasons = {s.speedup: s.left_off_because for s in swaps_of(layer) if s.left_off_because}
        explained |= set(reasons)
        for speedup, reason in reasons.items():
            name = speedup.replace("_", "-")
            name = f"the tuned kernel for {name}" if speedup in acting else name
            places[name, reason].append(path or "the model")
    rows = [f"{name} in {_by_block(paths)}, as {why}" for (name, why), paths in places.items()]
    for speedup in sorted(acting_nowhere - explained):
        rows.append(f"{speedup.replace('_', '-')}, as the model has no layer for it to act on")
    return [("Left off", text) for text in rows]


def _by_block(names: Iterable[str]) -> str:
    """Names that differ only in their block's number become one, such as trf_blocks.{0,1}.ff."""
    numbers = defaultdict(list)
    for name in names:
        parts = re.fullmatch(r"trf_blocks\.(\d+)(.*)", name)
        numbers[parts[2] if parts else name, bool(parts)].append(int(parts[1]) if parts else 0)
    merged = []
    for (name, in_a_block), blocks in numbers.items():
        listed = ",".join(map(str, sorted(blocks)))
        listed = "{" + listed + "}" if blocks[1:] else listed
        merged.append(f"trf_blocks.{listed}{name}" if in_a_block else name)
    return some_parts(merged, most=20)
