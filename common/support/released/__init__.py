"""The import paths and call forms of release 0.1, kept working from this one folder.

A module that only moved is listed in MOVED. One that also lost or changed a name has a file of its
old name here. For a lesson file, which stayed where it was, that file supplies the missing names.
New code never imports from here, but for resuming with the tokens that an old run had.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

LIBRARY = __name__.removesuffix(".support.released")  # common, or gptspeed.common
MOVED = {
    name: f"{folder}.{name}"
    for folder, names in {
        "support": "errors storage",
        "text": "corpus download textfile token_cache tokenizer",
        "formats": "book_format checkpoint export hf_format metrics weights",
        "measure": "audit cards evaluate flops probe profiling timing",
        "run": "diagnosis inference options plot progress report runfolder runlog "
        "signals speedups summary",
    }.items()
    for name in names.split()
} | {"fp8_linear": "fp8"}


class _Alias:
    """Importing the old path gives the very module that has taken its place."""

    def __init__(self, target: str) -> None:
        self.target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self.target)


class _LessonLoader(SourceFileLoader):
    """Loads a lesson file as usual, then lets it answer to its old names."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        stem = module.__name__.rpartition(".")[2]

        def old_name(name: str) -> Any:
            old = {} if name.startswith("_") else vars(import_module(f"{__name__}.{stem}"))
            if name not in old:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return old[name]

        vars(module)["__getattr__"] = old_name
        import_module(f"{__name__}._call_forms").extend(stem, module)


class Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, stem = name.rpartition(".")
        if package != LIBRARY:
            return None
        changed = Path(__file__).with_name(f"{stem}.py").exists()
        if spec := PathFinder.find_spec(name, path):
            if changed and spec.origin:
                spec.loader = _LessonLoader(name, spec.origin)
            return spec
        if not changed and stem not in MOVED:
            return None
        successor = f"{__name__}.{stem}" if changed else f"{LIBRARY}.{MOVED[stem]}"
        return ModuleSpec(name, _Alias(successor))  # type: ignore[arg-type]
