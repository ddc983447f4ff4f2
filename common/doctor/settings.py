"""Note the lines at which a script chooses its precision and its optimizer."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from .patches import intercept
from .places import TORCH, Place, current_stack, frames

HALF = (torch.bfloat16, torch.float16)
TF32_SETTERS = ("float32_matmul_precision", "cublas_allow_tf32", "fp32_precision_setter")


class Autocast(NamedTuple):
    place: Place
    device_type: str
    dtype: torch.dtype


class Settings:
    def __init__(self, undo: ExitStack) -> None:
        self.tf32: Place | None = None  # where it was last switched on or off
        self.cast: Place | None = None  # where weights were last made 16-bit
        self.made_at: WeakKeyDictionary[Any, Place] = WeakKeyDictionary()
        self.autocasts: set[Autocast] = set()  # those entered for training
        handlers: list[tuple[Any, str, Callable]] = [
            (torch.autocast, "__init__", self._make_autocast),
            (torch.autocast, "__enter__", self._enter_autocast),
            (torch.nn.Module, "_apply", self._convert_module),
            (torch, "set_default_dtype", self._set_default_dtype),
            (torch.optim.Optimizer, "__init__", self._make_optimizer),
            *((torch._C, f"_set_{name}", self._set_tf32) for name in TF32_SETTERS),
        ]
        for owner, name, handler in handlers:
            undo.enter_context(intercept(owner, name, handler))

    def _make_autocast(self, make: Callable, autocast: Any, *args: Any, **kwargs: Any) -> None:
        make(autocast, *args, **kwargs)
        # torch switches off an autocast for a device that is missing, so read what was asked for.
        if args[2] if len(args) > 2 else kwargs.get("enabled", True):
            self.made_at[autocast] = current_stack().own()

    def _enter_autocast(self, enter: Callable, autocast: Any) -> Any:
        is_training = torch.is_grad_enabled() and not torch._C._current_autograd_node()
        if is_training and (autocast in self.made_at or autocast._enabled):
            place = self.made_at.get(autocast) or current_stack().own()
            self.autocasts.add(Autocast(place, autocast.device, autocast.fast_dtype))
        return enter(autocast)

    def _convert_module(self, convert: Callable, module: Any, *args: Any, **kwargs: Any) -> Any:
        before = [weight.dtype for weight in module.parameters(recurse=False)]
        result = convert(module, *args, **kwargs)
        after = [weight.dtype for weight in module.parameters(recurse=False)]
        if after != before and after[0] in HALF:
            self.cast = current_stack().own()
        return result

    def _set_default_dtype(self, set_dtype: Callable, d: torch.dtype) -> None:
        set_dtype(d)
        if d in HALF:
            self.cast = current_stack().own()

    def _make_optimizer(self, make: Callable, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        self.made_at[optimizer] = current_stack().own()

    def _set_tf32(self, set_flag: Callable, *args: Any) -> None:
        set_flag(*args)
        # The compiler saves the setting and restores it.
        is_compiling = any(f.f_code.co_filename.startswith(TORCH + "_dynamo") for f in frames())
        if not is_compiling and not {"conv", "rnn", "mkldnn"} & set(args):
            self.tf32 = current_stack().own()
