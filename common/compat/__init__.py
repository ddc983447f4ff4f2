"""What earlier releases offered, kept working from this one folder.

A module that has only moved is listed in MOVED. One that has also lost or changed a name has a file
here. So has a lesson file that has lost a name, and it finds that through its `__getattr__`.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

LIBRARY = __name__.removesuffix(".compat")  # common, or gptspeed.common
_NOW_IN = {  # today's folder: {the folder that they were in: the modules}
    "support": {"": "errors storage", "kernels": "allocator"},
    "edits": {"support": "stock"},
    "building": {"formats": "architectures"},
    "text": {"": "download tokenizer"},
    "text.readers": {"text": "arrow_records csv_records fields json_records"},
    "formats": {
        "": "book_format checkpoint export hf_format metrics runfolder weights",
        "run": "runfolder",
        "planning": "runfolder",
    },
    "measure": {"": "audit cards evaluate flops probe profiling timing"},
    "flags": {"run": "arguments config_file"},
    "planning": {"": "speedups", "run": "speedups"},
    "display": {"": "plot progress report", "run": "compare loggers plot progress report"},
    "run": {"": "runlog signals summary"},
    "commands": {"": "diagnosis inference", "run": "diagnosis inference launcher"},
    "compat": {
        "": "arguments layers memory options settings",
        "run": "options",
        "formats": "edits",
    },
}
MOVED = {
    f"{before}.{name}".lstrip("."): f"{now}.{name}"
    for now, folders in _NOW_IN.items()
    for before, names in folders.items()
    for name in names.split()
} | {
    **dict.fromkeys(("corpus", "textfile", "token_cache"), "compat.text"),
    "matmul": "compat.layers",
    "plan": "compat.settings",
    "fp8_linear": "fp8",
    "display.edit_rows": "edits.report",
    "formats.gpt2_state": "formats.book_format",
    "formats.hf_llama": "formats.hf_config",
    "kernels.rope_table": "kernels.rope",
    "measure.attention": "measure.probe",
    "planning.batch": "planning.defaults",
    "planning.fit": "planning.memory",
    "planning.machine": "planning.timing",
    "planning.problem": "planning.defaults",
    "run.edit_record": "planning.start",
    "run.health": "run.divergence",
    "run.plan": "compat.options",
    "support.swaps": "edits.stock",
    **dict.fromkeys(("text.charsets", "text.readers.charsets"), "text.readers.textfile"),
    **dict.fromkeys(("text.compression", "text.readers.compression"), "text.readers.textfile"),
    "text.first_release": "compat.text",
    "text.wording": "support.errors",
    "text.textfile": "text.readers.textfile",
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
