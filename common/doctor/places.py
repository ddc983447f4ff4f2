"""Which line of the reader's code is running. torch's lines, Python's and ours do not count."""

import inspect
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

TORCH, DOCTOR = inspect.getfile(torch).removesuffix("__init__.py"), str(Path(__file__).parent)


class Place(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        path = Path(self.file)
        if is_installed(self.file):
            path = Path(self.file.rpartition("-packages")[2][1:])
        elif path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        return f"{path}:{self.line}"


class Stack(NamedTuple):
    places: tuple[Place, ...] = ()  # the outermost first
    module_depth: int = 0  # how many of them lie outside the outermost module, if one is running
    iterator_depth: int = 0  # the same, for the innermost iterator
    compiled_depth: int = 0  # and for the outermost compiled function
    by_hand: bool = False  # nothing of torch.nn is running below the innermost place

    @property
    def innermost(self) -> Place:
        return self.places[-1] if self.places else Place("<unknown>", 0, "")

    def own(self, depth: int = 0) -> Place:
        """A library such as transformers acts on the reader's behalf: name the reader's line."""
        own = [place for place in self.places[: depth or None] if not is_installed(place.file)]
        return own[-1] if own else self.innermost


def frames(frame: FrameType | None = None) -> list[FrameType]:
    """The outermost first."""
    found, frame = [], frame or sys._getframe(1)
    while frame:
        found.append(frame)
        frame = frame.f_back
    return found[::-1]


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


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


@cache
def is_readers(file: str) -> bool:
    is_pythons = file.startswith(sysconfig.get_path("stdlib")) and not is_installed(file)
    return not (is_pythons or file.startswith((TORCH, DOCTOR, "<frozen", "<eval_with_key")))
