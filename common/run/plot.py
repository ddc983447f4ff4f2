"""Loss curves, for one run or several."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..formats.metrics import METRICS, read_metrics
from ..support.errors import UserError, printable
from ..support.storage import atomic_write
from .compare import run_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

AXIS_LABELS = {"tokens": "Tokens trained on", "seconds": "Training seconds"}
Curve = tuple[list[float], list[float]]


def new_axes(width: float = 7, height: float = 4) -> "Axes":
    return new_panels(width, height, [1])[0]


def new_panels(width: float, height: float, shares: list[float]) -> list["Axes"]:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    panels = figure.subplots(len(shares), sharex=True, squeeze=False, height_ratios=shares)[:, 0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return list(panels)


def save_chart(axes: "Axes", path: Path) -> None:
    figure = axes.get_figure(root=True)
    kind = path.suffix.lstrip(".").lower()
    if figure is None or kind not in ("png", "svg", "pdf"):
        raise UserError(f"Cannot draw to {path}. Name a .png, .svg or .pdf file.")
    with atomic_write(path) as file:
        figure.savefig(file, format=kind)


def plot_runs(folders: Sequence[Path], path: Path, x: str = "tokens", y: str = "loss") -> None:
    """Faint lines are training loss. Lines with dots are validation loss, and a star its lowest."""
    runs = [_placed_lines(folder, x) for folder in folders]
    below = {"lr": "Rate", "grad_norm": "Gradient norm"} if len(runs) == 1 else {}
    below = {key: label for key, label in below.items() if _curve(runs[0], key)[0]}
    axes, *others = panels = new_panels(7, 4 + 1.1 * len(below), [3.5, *[1] * len(below)])
    handles, settled, highest = [], [], 0.0
    for index, lines in enumerate(runs):
        train = _curve(lines, "train_loss" if y == "loss" else "")
        validation = _curve(lines, "val_loss" if y == "loss" else "bits_per_byte")
        (faint,) = axes.plot(*train, color=f"C{index}", alpha=0.35, linewidth=1)
        (dotted,) = axes.plot(*validation, color=f"C{index}", marker="o", markersize=3.5)
        handles += [dotted] if len(runs) > 1 else [faint, dotted]
        labels = ["training", "validation"]
        if validation[0]:
            loss, place = min(zip(validation[1], validation[0], strict=True))
            star = axes.plot(place, loss, "*", color=f"C{index}", markersize=13)
            if len(runs) == 1:
                step = next(line["step"] for line in lines if line.get("x") == place)
                handles, labels = handles + star, [*labels, f"best: {loss:.3f} at step {step:,}"]
        # The first tenth falls so far that it would flatten the rest.
        end = max(train[0] + validation[0], default=0)
        for places, losses in (train, validation):
            settled += [v for at, v in zip(places, losses, strict=True) if at >= end / 10]
            highest = max(highest, *losses[:1], 0)
    if len(settled) > 3:
        low, high = min(settled), min(max(settled), 1.5 * highest)  # a blow-up leaves by the top
        axes.set_ylim(low - 0.05 * (high - low) - 1e-3, high + 0.1 * (high - low) + 1e-3)
    title = "validation (dots) and training (faint)" if len(runs) > 1 and y == "loss" else None
    labels = [printable(label) for label in run_labels(folders)] if len(runs) > 1 else labels
    for text in axes.legend(handles, labels, frameon=False, title=title).get_texts():
        text.set_parse_math(False)  # a folder's name is text, even with dollar signs in it
    axes.set_ylabel("Loss" if y == "loss" else "Validation bits a byte")
    for panel, (key, label) in zip(others, below.items(), strict=True):
        panel.plot(*_curve(runs[0], key), color="0.35", linewidth=1)
        values = _curve(runs[0], key)[1]
        spiky = key == "grad_norm" and max(values) > 20 * min(values) > 0
        panel.set(ylabel=label, yscale="log" if spiky else "linear")
    for panel in panels:
        panel.grid(alpha=0.2)
    panels[-1].set_xlabel(AXIS_LABELS[x])
    panels[-1].locator_params("x", nbins=6)
    save_chart(axes, path)


def _placed_lines(folder: Path, x: str) -> list[dict]:
    """The log, with each line's place under "x". Only evaluations read the clock."""
    lines = read_metrics(folder)
    if not lines:
        raise UserError(f"{folder} has no {METRICS} with steps in it. Give a run folder.")
    if x == "seconds":
        return [line | {"x": line["train_seconds"]} for line in lines if "train_seconds" in line]
    tokens = {0: 0} | {line["step"]: line["tokens"] for line in lines if "tokens" in line}
    return [line | {"x": tokens.get(line["step"], 0)} for line in lines]


def _curve(lines: list[dict], key: str) -> Curve:
    points = [line for line in lines if isinstance(line.get(key), int | float)]
    return [line["x"] for line in points], [line[key] for line in points]
