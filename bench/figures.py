"""Draw the chapter's pictures into docs/: python -m bench.figures"""

import math

import torch
from matplotlib.patches import Circle, Wedge

from common.config import ModelConfig, Speedups
from common.display.plot import new_axes, new_panels, save_chart
from common.kernels.apply import apply_speedups
from common.model import GPTModel, init_like_gpt2
from common.muon import orthogonalize
from common.text.corpus import builtin_text

from .launch import ROOT
from .live_tensors import LiveTensors
from .roofline import draw_roofline

FORMATS = {  # exponent bits, mantissa bits
    "fp32": (8, 23),
    "TF32": (8, 10),
    "bf16": (8, 7),
    "fp16": (5, 10),
    "fp8 e5m2": (5, 2),
    "fp8 e4m3": (4, 3),
}


def draw_bits() -> None:
    axes = new_axes(8, 2.8)
    for row, (exponent, mantissa) in enumerate(FORMATS.values()):
        first = 8 - exponent  # so that the mantissas line up
        for place, colour in enumerate(["0.6", *["C1"] * exponent, *["C0"] * mantissa], first):
            axes.barh(row, 0.88, 0.7, left=place, color=colour)
        axes.text(9.2 + mantissa, row, f"{exponent} + {mantissa}", va="center", fontsize=9)
    axes.text(0.44, -0.6, "sign", color="0.4", ha="center")
    axes.text(8.7, -0.6, "exponent: range", color="C1", ha="right")
    axes.text(9.4, -0.6, "mantissa: precision", color="C0")
    axes.set_yticks(range(len(FORMATS)), FORMATS)
    axes.set(xlim=(-0.2, 35), ylim=(5.5, -1.1), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    save_chart(axes, ROOT / "docs" / "bits.png")


def draw_memory() -> None:
    """Measured: the bytes of all live tensors after each operator of a step."""
    fused = Speedups(chunked_loss=True, fused_attention=True, native_layers=True)
    variants = {
        "the plain loop": Speedups(),
        "with the chunked loss": Speedups(chunked_loss=True),
        "and fused attention and layers": fused,
    }
    axes, tokens = new_axes(8, 3.6), torch.zeros(1, 1024, dtype=torch.int64)
    for name, on in variants.items():
        with LiveTensors() as live:
            model = GPTModel(ModelConfig(50257, 1024, 128, 4, 4))
            apply_speedups(model, on)
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            for _ in range(2):  # the first step makes the optimizer's state
                optimizer.zero_grad()
                ends = [len(live.history)]
                hidden = model.hidden(tokens)
                ends.append(len(live.history))
                loss = model.loss(hidden, tokens)
                ends.append(len(live.history))
                loss.backward()
                ends.append(len(live.history))
                optimizer.step()
        phases = [torch.linspace(i, i + 1, ends[i + 1] - ends[i]) for i in range(3)]
        megabytes = [count / 1e6 for count in live.history[ends[0] : ends[-1]]]
        axes.plot(torch.cat(phases), megabytes, label=name)
    axes.set_xticks([0.5, 1.5, 2.5], ["blocks, forward", "output layer and loss", "backward"])
    axes.set_xticks(range(4), minor=True)
    axes.tick_params("x", length=0)
    axes.grid(axis="x", which="minor", alpha=0.3)
    axes.set(ylabel="Tensors in memory, MB", ylim=0)
    axes.legend(frameon=False, loc="upper left")
    save_chart(axes, ROOT / "docs" / "step-memory.png")


def draw_overlap() -> None:
    """A sketch, with made-up lengths."""
    panels = new_panels(8, 3, [1, 1])
    titles = (
        "Send when backward has finished",
        "DDP: send each block's gradients as soon as they are ready",
    )
    for axes, title, overlapping in zip(panels, titles, (False, True), strict=True):
        blocks = [(1, 0.0, 4.0, "forward", "0.7")]
        for index in range(4):
            blocks.append((1, 4 + 2 * index, 2.0, f"backward {4 - index}", "C0"))
            start = 6 + 2 * index if overlapping else 12 + 1.5 * index
            blocks.append((0, start, 1.5, f"send {4 - index}", "C1"))
        blocks.append((1, start + 1.5, 1.5, "update", "0.7"))
        for row, left, width, label, colour in blocks:
            axes.barh(row, width - 0.06, 0.8, left=left, color=colour, alpha=0.6)
            axes.text(left + width / 2, row, label, ha="center", va="center", fontsize=8)
        axes.set_yticks([0, 1], ["sending", "computing"])
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xticks([])
    panels[-1].set_xlabel("Time (a sketch, not a measurement)")
    save_chart(panels[0], ROOT / "docs" / "overlap.png")


def draw_rope() -> None:
    """One pair of features of a query and of a key, at two places in a text."""
    axes = new_axes(8, 3)
    for centre, (key, query) in enumerate([(1, 3), (5, 7)]):
        x = 3.6 * centre
        axes.add_patch(Circle((x, 0), 1, fill=False, color="0.8"))
        axes.add_patch(Wedge((x, 0), 0.45, 20 * key, 20 * query, color="0.85"))
        for name, position, colour in (("key", key, "C1"), ("query", query, "C0")):
            dx, dy = math.cos(math.radians(20 * position)), math.sin(math.radians(20 * position))
            axes.arrow(x, 0, dx, dy, color=colour, width=0.02, length_includes_head=True)
            side = "left" if dx > -0.3 else "right"
            axes.text(x + 1.08 * dx, 1.08 * dy, f"{name} at {position}", color=colour, ha=side)
        axes.text(x, -0.35, "2 tokens apart:\n40 degrees", ha="center", va="top")
    axes.set(aspect="equal", xlim=(-1.3, 5.2), ylim=(-1.1, 1.3))
    axes.set_axis_off()
    save_chart(axes, ROOT / "docs" / "rope.png")


def draw_muon() -> None:
    """Measured: the gradient of one matrix of a new model, and what Muon makes of it."""
    torch.manual_seed(0)
    model = GPTModel(ModelConfig(256, 128, 128, 4, 4))
    init_like_gpt2(model)
    tokens = torch.tensor(list(builtin_text().encode()[: 16 * 129])).view(16, 129)
    model(tokens[:, :-1], tokens[:, 1:]).backward()
    gradient = model.get_parameter("trf_blocks.0.ff.layers.0.weight").grad
    assert gradient is not None
    axes = new_axes(8, 3)
    update = orthogonalize(gradient, torch.float32)
    for name, matrix in (("the gradient", gradient), ("Muon's update", update)):
        sizes = torch.linalg.svdvals(matrix)[:-1]  # LayerNorm leaves nothing in the last direction
        axes.plot(range(1, len(sizes) + 1), sizes / sizes[0], label=name)
    axes.set(xlabel="Direction, from the largest down", ylabel="Size, beside the largest", ylim=0)
    axes.legend(frameon=False)
    save_chart(axes, ROOT / "docs" / "muon.png")


if __name__ == "__main__":
    draw_bits()
    draw_memory()
    draw_overlap()
    draw_rope()
    draw_muon()
    draw_roofline(ROOT / "docs" / "roofline.png")
