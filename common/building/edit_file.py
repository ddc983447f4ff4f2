"""Load the function that --edit names, and apply it to a model."""

import builtins
import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..edits.fingerprints import LIBRARY, digest, edit_fingerprint, file_fingerprint
from ..edits.record import FUNCTION, Edits
from ..edits.stock import class_edits
from ..model import GPTModel
from ..support.errors import UserError


@dataclass
class Edit:
    """The function that --edit names."""

    function: Callable[[GPTModel], object]
    fingerprint: str
    before_weights: bool = False  # true if the weights to be loaded were saved with it in place
    _changed_a_class: bool = False

    def apply(self, model: GPTModel, seed: int) -> None:
        if self._changed_a_class:
            raise UserError(
                "The edit changes a class, and this run builds the model more than once, which "
                "would apply it twice. Change the model's own layers instead: see docs/ideas.md."
            )
        kinds = {type(layer) for layer in model.modules()}
        before = [class_edits(kind) for kind in kinds]
        its_own = set(model.parameters())
        torch.manual_seed(seed + 1)  # so that what it draws is the same whenever it is applied
        with _NotingFreezes() as freezes:
            result = self.function(model)
        if isinstance(result, nn.Module) and result is not model:
            raise UserError("edit(model) must change the model in place, not return another.")
        self._changed_a_class = before != [class_edits(kind) for kind in kinds]
        vars(model)["_edit_fingerprint"] = self.fingerprint
        # A layer that the edit has wrapped has a new name, but it was not added.
        vars(model)["_own_weights"] = {name for name, p in model.named_parameters() if p in its_own}
        vars(model)["_thawed"] = {
            name for name, p in model.named_parameters() if p in freezes.tensors and p.requires_grad
        }


class _NotingFreezes(TorchFunctionMode):
    """Collects the tensors whose requires_grad is set, so that --lora does not overrule that."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: set[Tensor] = set()

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in (Tensor.requires_grad_, vars(torch._C.TensorBase)["requires_grad"].__set__):
            self.tensors.add(args[0])
        return func(*args, **(kwargs or {}))


def load_edit(edit: Path | Callable | None, recorded: Edits | None = None) -> Edit | None:
    if edit is None:
        return None
    function = edit if callable(edit) else _run_file(edit).get("edit")
    if not callable(function):
        raise UserError(f"--edit {edit} defines no edit function. Write `def edit(model):` in it.")
    fingerprint = digest([edit_fingerprint(function), callable(edit) or file_fingerprint(edit)])
    return Edit(function, fingerprint, before_weights=bool(recorded and FUNCTION in recorded.code))


def _run_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"--edit {path}: no such file. Give a Python file with an edit(model).")
    module = sys.modules["gptspeed_edit"] = ModuleType("gptspeed_edit")
    module.__file__ = name = str(path.resolve())
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import the files beside it, as a script could
    linecache.checkcache(name)  # in a notebook, the file may have changed since it last ran
    try:
        code = compile(path.read_bytes(), name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"--edit {path} is not valid Python: {error}.") from None
    exec(code, vars(module))
    return vars(module)


def _import(name: str, scope: Any = None, _: Any = None, names: Any = (), level: int = 0) -> Any:
    """`from common.model import GELU` must give the very class that the running model has."""
    inside = name.removeprefix("gptspeed.")
    if level or inside.partition(".")[0] != "common" or (inside != name and not names):
        return builtins.__import__(name, scope, None, names, level)
    module = builtins.__import__(LIBRARY + inside.removeprefix("common"), fromlist=names)
    return module if names else sys.modules[LIBRARY]
