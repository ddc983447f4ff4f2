"""The report's rows about a reader's edits, the speed-ups that these rule out, and what runs."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from ..faster import VOCAB_MULTIPLE
from ..lora import is_adapter
from ..model import STOCK_WEIGHT, GPTModel
from ..support.errors import some_of
from .record import Edits
from .stock import acting_swaps, swaps_of

BLOCK_NUMBER = re.compile(r"(?<=^trf_blocks\.)\d+")
PASSES_OVER = {  # a function, and the inner layer's method whose work it does itself
    "fused_attend": ("", "causal_mask"),
    "blockwise_attend": ("", "causal_mask"),
    "fused_feed_forward": ("layers.1", "forward"),
}


def speedups_in(model: GPTModel) -> set[str]:
    """Those that act on at least one layer, read from the model itself."""
    swaps = [swap for layer in model.modules() for swap in swaps_of(layer)]
    found = {swap.speedup for swap in swaps if not swap.left_off_because}
    if all(swap.speedup != "pad_vocab" for swap in swaps):
        found |= {"pad_vocab"} if len(model.out_head.weight) % VOCAB_MULTIPLE == 0 else set()
    return found


def edit_rows(model: GPTModel, edits: Edits) -> list[tuple[str, str]]:
    own, weights = vars(model).get("_own_weights", ()), dict(model.named_parameters())
    added = [n for n in weights if not (n in own or is_adapter(n) or STOCK_WEIGHT.fullmatch(n))]
    count = sum(weights[name].numel() for name in added)
    # What lies inside a new layer goes without saying.
    inside = tuple(name.replace(" (layer)", ".") for name in edits.layers if "(layer)" in name)
    names = [name for name in edits.of_the_model | edits.training if not name.startswith(inside)]
    parameters = f"{count:,} parameters: {_by_block(added)}" if added else ""
    return [("Edits", _by_block(names)), ("Added", parameters)]


def kernel_rows(model: nn.Module) -> list[tuple[str, str]]:
    """Each function that runs in place of a plain method, with its file."""
    rows, passed_over = {}, []
    for layer in model.modules():
        for swap in acting_swaps(layer):
            name, file = _name_and_file(swap.runs)
            rows[layer, swap.method] = f"{swap.speedup.replace('_', '-')}: {name} in {file}"
            path, method = PASSES_OVER.get(name, ("", ""))
            passed_over.append((layer.get_submodule(path), method))
    texts = dict.fromkeys(text for key, text in rows.items() if key not in passed_over)
    return [("Runs", text) for text in texts]


def _name_and_file(function: Any) -> tuple[str, str]:
    function = getattr(function, "func", function)  # of a partial
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function))
    code, library = getattr(function, "__code__", None), Path(__file__).resolve().parents[1]
    file = Path(code.co_filename).resolve() if code else Path(str(function.__module__))
    place = file.relative_to(library).as_posix() if library in file.parents else file.name
    return function.__name__, place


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
    blocks: dict[str, list[str]] = defaultdict(list)
    for name in names:
        blocks[BLOCK_NUMBER.sub("#", name)] += BLOCK_NUMBER.findall(name)
    merged = []
    for name, numbers in blocks.items():
        listed = ",".join(sorted(numbers, key=int))
        merged.append(name.replace("#", "{" + listed + "}" if numbers[1:] else listed))
    return some_of(merged, 20)
