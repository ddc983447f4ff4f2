"""A Markdown table that also lines up in a terminal."""

from collections.abc import Sequence

from .errors import printable


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [
        [printable(cell).replace("|", "\\|").replace("\n", " ") for cell in row]
        for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
