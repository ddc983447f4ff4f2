"""Names that came from outside, made safe to print."""

from collections.abc import Sequence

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
