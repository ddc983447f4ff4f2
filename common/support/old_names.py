"""The one door from today's files to compat/. Only a program that uses an old name opens it."""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any


def old_names(stem: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which finds what earlier releases offered in that module."""

    def find(name: str) -> Any:
        old = None if name.startswith("_") else import_module(f"...compat.{stem}", __name__)
        if old is None or not hasattr(old, name):
            raise AttributeError(f"module {stem!r} has no attribute {name!r}")
        return getattr(old, name)

    return find


def follow_renames(module_name: str, **new_names: str) -> None:
    """Keep each function's old name. An edit that assigns to it still replaces the function."""

    class Renamed(ModuleType):
        def __setattr__(self, name: str, value: Any) -> None:
            vars(self).update({name: value, new_names.get(name, name): value})

    module = sys.modules[module_name]
    vars(module).update({old: vars(module)[new] for old, new in new_names.items()})
    module.__class__ = Renamed
