"""Draw the chapter's pictures into docs/: python -m bench.figures"""

import torch

from common.config import PRESETS, ModelConfig, Speedups
from common.display.plot import new_axes, new_panels, save_chart
from common.kernels.apply import apply_speedups
from common.model import GPTModel

from .launch import ROOT
from .live_tensors import LiveTensors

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
    size = PRESETS["small"]
    cfg = ModelConfig(50257, size.context_length, size.emb_dim, size.n_heads, size.n_layers)
    fused = {"native_layers": True, "fused_attention": True, "fused_optimizer": True}
    variants = {
        "the book's way": Speedups(),
        "fused layers": Speedups(**fused),
        "and the chunked loss": Speedups(**fused, chunked_loss=True),
    }
    axes, tokens = new_axes(8, 3.6), torch.zeros(8, cfg.context_length, dtype=torch.int64)
    for name, on in variants.items():
        with LiveTensors() as live:
            model = GPTModel(cfg)
            apply_speedups(model, on)
            optimizer = torch.optim.AdamW(model.parameters(), fused=on.fused_optimizer)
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
                ends.append(len(live.history))
        phases = [torch.linspace(i, i + 1, ends[i + 1] - ends[i]) for i in range(4)]
        gigabytes = [count / 1e9 for count in live.history[ends[0] : ends[-1]]]
        axes.plot(torch.cat(phases), gigabytes, label=f"{name}: peak {max(gigabytes):.2f} GB")
    axes.set_xticks([0.5, 1.5, 2.5, 3.5], ["blocks, forward", "loss", "backward", "optimizer"])
    axes.set_xticks(range(5), minor=True)
    axes.tick_params("x", length=0)
    axes.grid(axis="x", which="minor", alpha=0.3)
    axes.set(ylabel="Live tensors, GB", ylim=0)
    axes.legend(frameon=False, loc="upper left")
    save_chart(axes, ROOT / "docs" / "step-memory.png")


def draw_overlap() -> None:
    """A sketch, with made-up lengths."""
    panels = new_panels(8, 3, [1, 1])
    titles = "Send when backward has finished", "DDP: send each bucket as soon as it is ready"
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
        axes.set_yticks([0, 1], ["network", "device"])
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xticks([])
    panels[-1].set_xlabel("Time (a sketch, not a measurement)")
    save_chart(panels[0], ROOT / "docs" / "overlap.png")


if __name__ == "__main__":
    draw_bits()
    draw_memory()
    draw_overlap()
