"""What a run records about a reader's edits, and how that is compared with the code of today."""

import linecache
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import isfunction, unwrap
from pathlib import Path

from torch import nn

from ..fp8 import Float8Linear
from ..lora import LoRALinear
from ..model import GPTModel, MultiHeadAttention
from ..support.errors import UserError, some_of
from .fingerprints import LESSON, MODEL_FILES, PLAIN_VALUES, digest, edit_fingerprint, lesson_parts
from .layers import why_mask_is_not_stock
from .stock import class_edits, own_edits

FUNCTION = "edit(model)"  # the name under which --edit's function is recorded
COPIES = "edits"  # the folder of a run that holds the edited source
BY_NAME = "unknown"  # the fingerprint of an edit that an earlier release recorded
SET_BY_SPEEDUPS = ("training", "out_features", "native", "fnuz")
FASTER_LAYERS = ("fresh_", "native_", "fused_", "checkpointed_")  # in faster.py
ONLY_FOR_TRAINING = ("init_", "add_adapters", "KVCache.")  # in the model's files


@dataclass(frozen=True)
class Edits:
    """The parts that are not stock, each with its fingerprint."""

    code: dict[str, str] = field(default_factory=dict)  # the layers' methods, and --edit's function
    layers: dict[str, str] = field(default_factory=dict)  # what was done to single layers
    training: dict[str, str] = field(default_factory=dict)  # what the stored weights do not need

    @property
    def of_the_model(self) -> dict[str, str]:
        return self.code | self.layers


def find_edits(model: GPTModel, unedited: GPTModel) -> Edits:
    """`unedited` is the model as its constructor makes it. Speed-ups do not count as edits."""
    applied = vars(model).get("_edit_fingerprint")
    code = {FUNCTION: applied} if applied else {}
    code |= _lesson_edits({"faster": FASTER_LAYERS})
    for kind in dict.fromkeys(map(type, model.modules())):
        code |= class_edits(kind)
    before, now = dict(unedited.named_modules()), dict(model.named_modules())
    layers = {f"{path} (removed)": "" for path in before.keys() - now.keys()}
    for path, layer in now.items():
        found = own_edits(layer)
        if path not in before or _outline(layer) != _outline(before[path]):
            found["layer"] = digest(_outline(layer))
        has_a_mask = isinstance(layer, MultiHeadAttention) and not layer.mask.is_meta
        if has_a_mask and why_mask_is_not_stock(layer):
            found["mask"] = digest(layer.mask.shape)
        layers |= {f"{path or 'the model'} ({name})": mark for name, mark in found.items()}
    return Edits(code, dict(sorted(layers.items())))


def _outline(layer: nn.Module) -> list:
    """A layer's kind, its settings, and the names of its own tensors."""
    kind = "Linear" if isinstance(layer, Float8Linear | LoRALinear) else type(layer).__name__
    settings = {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, PLAIN_VALUES) and name[0] != "_" and name not in SET_BY_SPEEDUPS
    }
    tensors = {name for name, _ in (*layer.named_parameters("", False), *layer._buffers.items())}
    return [kind, sorted(settings.items()), sorted(tensors - {"rope", "lora_a", "lora_b"})]


def training_edits(uses_muon: bool) -> dict[str, str]:
    """The edits to the lesson outside the model's layers."""
    stems = {"config", *LESSON} - (set() if uses_muon else {"muon"})
    return _lesson_edits({stem: ONLY_FOR_TRAINING if stem in MODEL_FILES else "" for stem in stems})


def _lesson_edits(starts: dict) -> dict[str, str]:
    """In each file that is named, of the functions and constants whose names start like that."""
    found: dict[str, tuple[str, str]] = {}
    for stem, name, part in lesson_parts():
        if name.startswith(starts.get(stem, ())) and (mark := edit_fingerprint(part, name)):
            found.setdefault(name, (stem, mark))  # a later file has only imported that constant
    return {f"{name} in {stem}.py": mark for name, (stem, mark) in found.items()}


def differences(recorded: dict[str, str], present: dict[str, str]) -> list[str]:
    """The recorded edits that are missing now, or are not what they were."""
    kept = {name for name, mark in present.items() if recorded.get(name) in (BY_NAME, mark)}
    return [name for name in recorded if name not in kept]


def compare_edits(
    recorded: dict[str, str], present: dict[str, str], label: str, strict: bool, allow_missing: bool
) -> str:
    """Refuses weights whose edits are missing, or if `strict`, different. Else gives a warning."""
    changed = differences(recorded, present)
    if missing := [name for name in changed if name not in present]:
        fault = f"{label} was trained with edits that are missing now: {some_of(missing, 8)}"
    elif changed:
        how = "edits that are different now" if strict else "other versions of these edits"
        fault = f"{label} was trained with {how}: {some_of(changed, 8)}"
    else:
        added = [name for name in present if name not in recorded]
        return f"{label} was trained without these edits: {some_of(added, 8)}" if added else ""
    if (missing or strict) and not allow_missing:
        raise UserError(
            f"{fault}. Give the same --edit, or put the same edits back into the code: the run's "
            f"folder has a copy in {COPIES}/. To go on all the same, add --allow-missing-edits."
        )
    return fault


def edited_sources(model: GPTModel, edit: Callable | None, edits: Edits) -> dict[str, str]:
    """The text of each file that holds an edit, by its name. They are for people to read."""
    functions = [getattr(edit, "func", edit)] if edit else []
    for kind in {type(layer) for layer in model.modules()}:
        functions += [getattr(kind, name.partition(".")[2]) for name in class_edits(kind)]
    files = {f.__code__.co_filename for f in map(unwrap, functions) if isfunction(f)}
    files |= {str(Path(__file__).parents[1] / name.split()[-1]) for name in edits.training}
    texts = {file: "".join(linecache.getlines(file)) for file in sorted(files)}
    return {f"{Path(file).stem.strip('<>')}.py": text for file, text in texts.items() if text}
