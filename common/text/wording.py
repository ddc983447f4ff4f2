"""Names that came from outside, made safe to print."""

import shlex
import unicodedata
from collections.abc import Sequence


def printable(name: object) -> str:
    """Control characters are spelt out, so that a file's name cannot command the terminal."""
    unsafe = ("Cc", "Cs", "Zl", "Zp")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in unsafe else c for c in str(name))


def quoted(name: object) -> str:
    """As it would be typed after a flag."""
    return shlex.quote(printable(name))


def some_of(names: Sequence[object], shown: int = 3) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(printable(name) for name in names[:shown]) + more
