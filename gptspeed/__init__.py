"""Train and use a GPT from Python: `train`, `load`, `experiment`, `doctor`. See docs/python.md."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._scripts import INSTALLED, ROOT, Finder

if TYPE_CHECKING:
    from common.doctor.front import doctor

    from ._api import Model, Result, UserError, experiment, load, train

__all__ = ["Model", "Result", "UserError", "doctor", "experiment", "load", "train"]
_HOMES = {"UserError": ".common.support.errors", "doctor": ".common.doctor.front"}  # else _api

if not INSTALLED:  # in a clone, common/ and the others lie beside this folder, not in it
    __path__.append(str(ROOT))
sys.meta_path.insert(0, Finder())


def __getattr__(name: str) -> Any:
    """torch loads only when it is needed, so that `gptspeed --help` answers at once."""
    if name == "__version__":
        return import_module(".common", __name__).__version__
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "._api"), __name__), name)
