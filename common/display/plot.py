"""Loss curves, for one run or several."""

import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..formats.metrics import placed_lines
from ..support.errors import UserError, printable
from ..support.storage import atomic_write
from .compare import group_runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

AXIS_LABELS = {"tokens": "Tokens trained on", "seconds": "Training seconds"}
PANELS = {"lr": "Rate", "grad_norm": "Gradient norm"}  # below the losses of a single run
FOR_OTHER_SCRIPTS = "Noto Sans CJK JP,PingFang SC,Arial Unicode MS,Microsoft YaHei,Noto Sans"


def new_axes(width: float = 7, height: float = 4) -> "Axes":
    return new_panels(width, height, [1])[0]


def new_panels(width: float, height: float, shares: list, sharex: bool = True) -> list["Axes"]:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    panels = figure.subplots(len(shares), sharex=sharex, squeeze=False, height_ratios=shares)[:, 0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return list(panels)


def save_chart(axes: "Axes", path: Path) -> None:
    figure = axes.get_figure(root=True)
    kind = path.suffix.lstrip(".").lower()
    if figure is None or kind not in ("png", "svg", "pdf"):
        raise UserError(f"Cannot draw to {path}. Name a .png, .svg or .pdf file.")
    with atomic_write(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(file, format=kind)


def plot_runs(folders: Sequence[Path], path: Path, x: str = "tokens", y: str = "loss") -> None:
    """Faint lines are training loss. Lines with dots are validation loss, and a star its lowest.

    Runs that differ only in their seed are drawn as their mean, with a band for their spread.
    """
    groups, alone = group_runs(folders), len(folders) == 1
    logs = [[placed_lines(folder, x) for folder in group.runs.values()] for group in groups]
    first, key = logs[0][0], "val_loss" if y == "loss" else "bits_per_byte"
    below = [name for name in PANELS if alone and _curve(first, name)[0]]
    axes, *others = panels = new_panels(7, 4 + 1.1 * len(below), [3.5, *[1] * len(below)])
    legend: dict[Line2D, str] = {}
    for index, (group, runs) in enumerate(zip(groups, logs, strict=True)):
        training, colour = _curve(runs[0] if y == "loss" else [], "train_loss"), f"C{index}"
        [faint] = axes.plot(*training, color=colour, alpha=0.35, linewidth=1)
        dotted = _draw_mean(axes, runs, key, colour)
        legend |= {faint: "training", dotted: "validation"} if alone else {dotted: group.label}
        if points := np.array(dotted.get_xydata()).tolist():
            place, loss = min(points, key=lambda point: point[1])
            [star] = axes.plot(place, loss, "*", color=colour, markersize=13)
            if alone:
                step = next(line["step"] for line in first if line["x"] == place)
                legend[star] = f"best: {loss:.3f} at step {step:,}"
    _zoom_past_the_start(axes)
    title = "validation (dots) and training (faint)" if not alone and y == "loss" else None
    labels = map(printable, legend.values())
    for text in axes.legend([*legend], [*labels], frameon=False, title=title).get_texts():
        text.set(parse_math=False, fontfamily=_fonts())  # a folder's name may have dollar signs
    axes.set_ylabel("Loss" if y == "loss" else "Validation bits a byte")
    for panel, name in zip(others, below, strict=True):
        places, values = _curve(first, name)
        panel.plot(places, values, color="0.35", linewidth=1)
        spiky = name == "grad_norm" and max(values) > 20 * min(values) > 0
        panel.set(ylabel=PANELS[name], yscale="log" if spiky else "linear")
    for panel in panels:
        panel.grid(alpha=0.2)
    panels[-1].set_xlabel(AXIS_LABELS[x])
    panels[-1].locator_params("x", nbins=6)
    save_chart(axes, path)


def plot_experiment(arms: list[dict], path: Path) -> None:
    """Above, each arm's mean curve at its best rate. Below, the differences and their intervals."""
    height = 0.6 + 0.35 * len(arms)
    above, below = new_panels(8, 4 + height, [4, height], sharex=False)
    x = "seconds" if len({arm["steps"] for arm in arms} - {None}) > 1 else "tokens"
    labels = []
    for index, arm in enumerate(arms):
        ended = [run for run, loss in zip(arm["runs"], arm["losses"], strict=True) if loss]
        # The untrained model's loss would flatten the rest.
        logs = [[line for line in placed_lines(Path(run), x) if line["step"]] for run in ended]
        _draw_mean(above, logs or [[]], "bits_per_byte", f"C{index}")
        if arm.get("difference") is not None:
            reach = None if arm["low"] is None else arm["high"] - arm["difference"]
            below.errorbar(arm["difference"], index, xerr=reach, fmt="o", color=f"C{index}")
        name = printable(textwrap.shorten(arm["name"], 40, placeholder="..."))
        labels.append(f"{name}: {arm['verdict']}" if "verdict" in arm else name)
    below.set_yticks(range(len(arms)), labels, parse_math=False, fontfamily=_fonts())
    for index, label in enumerate(below.get_yticklabels()):
        label.set_color(f"C{index}")  # so these are the legend of the curves too
    below.axvline(0, color="0.35", linewidth=1)
    below.set(ylim=(len(arms) - 0.5, -0.5), xlabel="Difference in bits a byte, with 95% interval")
    above.set(xlabel=AXIS_LABELS[x], ylabel="Validation bits a byte")
    save_chart(above, path)


def _draw_mean(axes: "Axes", logs: list[list[dict]], key: str, colour: str) -> "Line2D":
    """At the places where the first run was evaluated, in a band of one standard deviation."""
    (places, mean), *others = curves = [_curve(lines, key) for lines in logs]
    if others and all(curve[0] for curve in curves):
        values = np.array([np.interp(places, *curve) for curve in curves])
        mean, spread = values.mean(0), values.std(0, ddof=1)
        axes.fill_between(places, mean - spread, mean + spread, color=colour, alpha=0.2, lw=0)
    return axes.plot(places, mean, "o-", color=colour, markersize=3.5)[0]


def _zoom_past_the_start(axes: "Axes") -> None:
    """The first tenth falls so far that it would flatten the rest. A blow-up leaves by the top."""
    curves = [points for line in axes.lines if len(points := np.array(line.get_xydata())) > 1]
    settled = [loss for points in curves for place, loss in points if place >= points[-1, 0] / 10]
    if len(settled) > 3:
        low, high = min(settled), min(max(settled), 1.5 * max(points[0, 1] for points in curves))
        axes.set_ylim(low - 0.05 * (high - low) - 1e-3, high + 0.1 * (high - low) + 1e-3)


def _fonts() -> list[str]:
    """matplotlib's own font has no Chinese, among others. Add those that this machine has."""
    from matplotlib.font_manager import get_font_names

    return ["DejaVu Sans", *sorted(set(FOR_OTHER_SCRIPTS.split(",")) & set(get_font_names()))]


def _curve(lines: list[dict], key: str) -> tuple[list[float], list[float]]:
    points = [line for line in lines if isinstance(line.get(key), int | float)]
    return [line["x"] for line in points], [line[key] for line in points]
