"""What earlier releases offered, kept working from this one folder.

A module that has only moved is listed in MOVED. One that has also lost or changed a name has a file
here. So has a lesson file that has lost a name, and it finds that through its `__getattr__`.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

LIBRARY = __name__.removesuffix(".compat")  # common, or gptspeed.common
_NOW_IN = {  # today's folder: those of its modules that release 0.1 had at the top of common/
    "support": "errors storage",
    "text": "download tokenizer",
    "formats": "book_format checkpoint export hf_format metrics runfolder weights",
    "measure": "audit cards evaluate flops probe profiling timing",
    "planning": "speedups",
    "display": "plot progress report",
    "run": "runlog signals summary",
    "commands": "diagnosis inference",
    "compat": "arguments layers memory options settings",
}
MOVED = {name: f"{now}.{name}" for now, names in _NOW_IN.items() for name in names.split()} | {
    **dict.fromkeys(("corpus", "textfile", "token_cache"), "compat.text"),
    "matmul": "compat.layers",
    "plan": "compat.settings",
    "fp8_linear": "fp8",
    # The scripts of later releases imported these. The rest of their folders was private.
    "formats.architectures": "building.architectures",
    "kernels.allocator": "support.allocator",
    **dict.fromkeys(("run.options", "run.plan"), "compat.options"),
    "run.speedups": "planning.speedups",
    "support.swaps": "edits.stock",
}


class OldPaths:
    """An importer for which an old path gives the very module that has taken its place."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_ours = name.startswith(f"{LIBRARY}.") and name.removeprefix(f"{LIBRARY}.") in MOVED
        return ModuleSpec(name, self) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        successor = MOVED[module.__name__.removeprefix(f"{LIBRARY}.")]
        sys.modules[module.__name__] = import_module(f"{LIBRARY}.{successor}")
