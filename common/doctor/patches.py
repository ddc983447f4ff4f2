"""Change one of torch's functions or settings, for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


@contextmanager
def intercept(owner: Any, name: str, handler: Callable) -> Iterator[None]:
    """Calls of `owner.name(...)` become `handler(the original, ...)`."""
    original = getattr(owner, name)

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    is_active = True  # `from torch import save` would keep the replacement after we have left
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        is_active = False
        setattr(owner, name, original)


@contextmanager
def changed(set_value: Callable, usual: Any, value: Any) -> Iterator[None]:
    set_value(value)
    try:
        yield
    finally:
        set_value(usual)
