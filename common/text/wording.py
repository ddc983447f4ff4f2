"""How our messages quote what came from outside: names, and other libraries' errors."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..support import errors


def printable(name: object) -> str:
    """A message may have several lines, but a name in it stays on one."""
    return errors.printable(name).replace("\n", "\\n")


def quoted(name: object) -> str:
    """As it would be typed after a flag."""
    return errors.quoted(printable(name))


def some_of(names: Sequence[object], shown: int = 3) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(printable(name) for name in names[:shown]) + more


def warn(warning: str) -> None:
    if warning:
        print(f"Warning: {errors.printable(warning)}", file=sys.stderr)


@contextmanager
def explained(fault: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """An error of these kinds is the user's to mend. Its own words go in brackets."""
    try:
        yield
    except kinds as error:
        raise errors.UserError(f"{fault} ({errors.first_line(error)}). {remedy}") from None
