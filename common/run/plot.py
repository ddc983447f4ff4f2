"""Loss curves, for one run or several."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..support.errors import UserError
from ..support.storage import atomic_write
from .metrics import METRICS, read_metrics

if TYPE_CHECKING:
    from matplotlib.axes import Axes

AXIS_LABELS = {"tokens": "Tokens trained on", "seconds": "Training seconds"}


def new_axes(width: float = 7, height: float = 4) -> "Axes":
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    axes = Figure(figsize=(width, height), dpi=110, layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def save_chart(axes: "Axes", path: Path) -> None:
    figure = axes.get_figure(root=True)
    kind = path.suffix.lstrip(".").lower()
    if figure is None or kind not in ("png", "svg", "pdf"):
        raise UserError(f"Cannot draw to {path}. Name a .png, .svg or .pdf file.")
    with atomic_write(path) as file:
        figure.savefig(file, format=kind)


def plot_runs(folders: Sequence[Path], path: Path, x: str = "tokens") -> None:
    """Faint lines are training loss. Lines with dots are validation loss."""
    axes = new_axes()
    handles, labels = [], []
    for index, folder in enumerate(folders):
        train, validation = _curves(folder, x)
        (faint,) = axes.plot(*train, color=f"C{index}", alpha=0.35, linewidth=1)
        (dotted,) = axes.plot(*validation, color=f"C{index}", marker="o", markersize=3.5)
        handles += [dotted] if len(folders) > 1 else [faint, dotted]
        labels += [str(folder)] if len(folders) > 1 else ["training", "validation"]
    title = "validation (dots) and training (faint)" if len(folders) > 1 else None
    for text in axes.legend(handles, labels, frameon=False, title=title).get_texts():
        text.set_parse_math(False)  # a folder's name is text, even with dollar signs in it
    axes.set(xlabel=AXIS_LABELS[x], ylabel="Loss")
    axes.grid(alpha=0.2)
    save_chart(axes, path)


def _curves(folder: Path, x: str) -> list[tuple[list[float], list[float]]]:
    lines = read_metrics(folder)
    if not lines:
        raise UserError(f"{folder} has no {METRICS} with steps in it. Give a run folder.")
    # Only evaluations read the clock, so against seconds there is no training curve.
    position = "train_seconds" if x == "seconds" else "tokens"
    tokens = {0: 0} | {line["step"]: line["tokens"] for line in lines if "tokens" in line}
    placed = [{"tokens": tokens.get(line["step"], 0)} | line for line in lines]
    curves = []
    for loss in ("train_loss", "val_loss"):
        points = [line for line in placed if loss in line and position in line]
        curves.append(([line[position] for line in points], [line[loss] for line in points]))
    return curves
