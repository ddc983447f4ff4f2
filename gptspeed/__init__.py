"""Train and use a GPT from Python: `train`, `load`, `experiment`, `doctor`. See docs/python.md."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._scripts import INSTALLED, ROOT, Finder

if TYPE_CHECKING:
    from common.doctor.front import doctor

    from ._api import Model, Result, UserError, experiment, load, train

__all__ = ["Model", "Result", "UserError", "doctor", "experiment", "load", "train"]

if not INSTALLED:  # in a clone, common/ and the others lie beside this folder, not in it
    __path__.append(str(ROOT))
sys.meta_path.insert(0, Finder())


def __getattr__(name: str) -> Any:
    """torch loads only when it is needed, so that `gptspeed --help` answers at once."""
    if name == "__version__":
        return import_module(".common", __name__).__version__
    if name == "UserError":
        return import_module(".common.support.errors", __name__).UserError
    if name == "doctor":  # unlike the rest, it needs only torch
        return import_module(".common.doctor.front", __name__).doctor
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("._api", __name__), name)
