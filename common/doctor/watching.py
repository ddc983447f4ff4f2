"""The two ways of looking into a script: read its stack, and stand in front of torch's calls."""

import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from pathlib import Path
from pkgutil import resolve_name
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch

TORCH, DOCTOR = inspect.getfile(torch).removesuffix("__init__.py"), str(Path(__file__).parent)
PACKAGES = re.compile(r".*(site|dist)-packages.")  # the start of an installed file's path
HALF = (torch.bfloat16, torch.float16)


class Place(NamedTuple):  # a line that is not torch's, Python's or ours
    file: str
    line: int
    function: str = ""

    def __str__(self) -> str:
        return f"{PACKAGES.sub('', self.file).removeprefix(f'{Path.cwd()}{os.sep}')}:{self.line}"


class Stack(NamedTuple):
    places: tuple[Place, ...] = ()  # the outermost first
    module_depth: int = 0  # how many of them lie outside the outermost module, if one is running
    iterator_depth: int = 0  # the same, for the innermost iterator
    compiled_depth: int = 0  # and for the outermost compiled function
    by_hand: bool = False  # nothing of torch.nn is running below the innermost place

    def innermost(self, depth: int = 0) -> Place:
        return self.places[: depth or None][-1] if self.places else Place("<unknown>", 0)

    def own(self, depth: int = 0) -> Place:
        """A library such as transformers acts on the reader's behalf: name the reader's line."""
        own = [place for place in self.places[: depth or None] if not PACKAGES.match(place.file)]
        return own[-1] if own else self.innermost()


def frames(innermost: FrameType | None = None) -> list[FrameType]:
    """The outermost first."""
    return [frame for frame, _ in walk_stack(innermost or sys._getframe(1))][::-1]


def current_stack(frame: FrameType | None = None) -> Stack:
    places: list[Place] = []
    module_depth, iterator_depth, compiled_depth, by_hand = 0, 0, 0, False
    # Not from this frame, which would then refer to itself, and keep its callers' tensors alive.
    for each in frames(frame or sys._getframe(1)):
        file, function = each.f_code.co_filename, each.f_code.co_name
        if function == "compile_wrapper":
            compiled_depth = compiled_depth or len(places)
        if function == "_call_impl":
            module_depth = module_depth or len(places)
        is_generator = each.f_code.co_flags & inspect.CO_GENERATOR and function != "<genexpr>"
        if is_generator or function in ("__iter__", "__next__", "__getitem__"):
            iterator_depth = len(places)
        if is_readers(file):
            places.append(Place(file, each.f_lineno or 0, function))
        by_hand = is_readers(file) or (by_hand and not file.startswith(TORCH + "nn"))
    return Stack(tuple(places), module_depth, iterator_depth, compiled_depth, by_hand)


@cache
def is_readers(file: str) -> bool:
    is_pythons = file.startswith(sysconfig.get_path("stdlib")) and not PACKAGES.match(file)
    return not (is_pythons or file.startswith((TORCH, DOCTOR, "<frozen", "<eval_with_key")))


def intercept(undo: ExitStack, handler: Callable, *paths: str) -> None:
    """Until `undo` closes, each call of these functions becomes `handler(the original, ...)`."""
    active = [handler]
    undo.callback(active.clear)  # `from torch import save` keeps the replacement after we have left
    for owner, _, name in (path.rpartition(".") for path in paths):
        original = getattr(resolve_name(owner), name)

        @wraps(original)
        def replacement(*args: Any, _original: Callable = original, **kwargs: Any) -> Any:
            return handler(_original, *args, **kwargs) if active else _original(*args, **kwargs)

        undo.enter_context(patch(f"{owner}.{name}", replacement))


class Settings:
    """The places at which a script chooses its precision and its optimizer."""

    def __init__(self, undo: ExitStack) -> None:
        self.tf32: Place | None = None  # where it was last switched on or off
        self.cast: Place | None = None  # where weights were last made 16-bit
        self.made_at: WeakKeyDictionary[Any, Place] = WeakKeyDictionary()
        self.autocasts: dict[Place, tuple[str, torch.dtype]] = {}  # those entered for training
        self.autocast_is_overruled = False  # while the script is timed without it
        intercept(undo, self._make, "torch.optim.Optimizer.__init__", "torch.autocast.__init__")
        intercept(undo, self._enter_autocast, "torch.autocast.__enter__")
        casts = (f"torch.nn.Module.{name}" for name in ("to", "type", "half", "bfloat16"))
        intercept(undo, self._cast, "torch.set_default_dtype", *casts)
        setters = ("float32_matmul_precision", "cublas_allow_tf32", "fp32_precision_setter")
        intercept(undo, self._set_tf32, *(f"torch._C._set_{name}" for name in setters))

    def _make(self, make: Callable, made: Any, *args: Any, **kwargs: Any) -> None:
        make(made, *args, **kwargs)
        # torch switches off an autocast for a device that is missing, so read what was asked for.
        if args[2] if len(args) > 2 else kwargs.get("enabled", True):
            self.made_at[made] = current_stack().own()

    def _enter_autocast(self, enter: Callable, autocast: Any) -> Any:
        is_training = torch.is_grad_enabled() and not torch._C._current_autograd_node()
        if is_training and (autocast in self.made_at or autocast._enabled):
            place = self.made_at.get(autocast) or current_stack().own()
            self.autocasts[place] = autocast.device, autocast.fast_dtype
        enter(autocast)
        if self.autocast_is_overruled:
            torch.set_autocast_enabled(autocast.device, False)
        return autocast

    def _cast(self, cast: Callable, *args: Any, **kwargs: Any) -> Any:
        dtypes = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)]
        if cast.__name__ in ("half", "bfloat16") or set(dtypes) & set(HALF):
            self.cast = current_stack().own()
        return cast(*args, **kwargs)

    def _set_tf32(self, set_flag: Callable, *args: Any) -> None:
        set_flag(*args)
        # The compiler saves the setting and restores it.
        is_compiling = any(f.f_code.co_filename.startswith(TORCH + "_dynamo") for f in frames())
        if not is_compiling and not {"conv", "rnn", "mkldnn"} & set(args):
            self.tf32 = current_stack().own()
