"""The one door from today's files to compat/. Only a program that uses an old name opens it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def old_names(stem: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which finds what earlier releases offered in that module."""

    def find(name: str) -> Any:
        old = None if name.startswith("_") else import_module(f"...compat.{stem}", __name__)
        if old is None or not hasattr(old, name):
            raise AttributeError(f"module {stem!r} has no attribute {name!r}")
        return getattr(old, name)

    return find
