"""Run the scripts, which say `import common`, against the one library under `gptspeed.common`."""

import builtins
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

INSTALLED = Path(__file__).with_name("common").is_dir()
ROOT = Path(__file__).resolve().parents[0 if INSTALLED else 1]
FOLDERS = ("common", "bench", "scripts", "ch05_training_speed")


def _import(name: str, scope: Any = None, _: Any = None, names: Any = (), level: int = 0) -> Any:
    top = name.partition(".")[0]
    if level or top not in FOLDERS:
        return builtins.__import__(name, scope, None, names, level)
    module = builtins.__import__(f"gptspeed.{name}", fromlist=names)
    return module if names else sys.modules[f"gptspeed.{top}"]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        before = list(sys.path)
        try:
            super().exec_module(module)
        finally:
            sys.path[:] = before  # a script puts its parent's parent there


class Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        parts = name.split(".")
        if len(parts) < 3 or parts[0] != "gptspeed" or parts[1] not in FOLDERS[1:]:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec
