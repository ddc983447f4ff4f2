"""Loss curves from one seed in each precision, and with the whole model cast to bf16."""

import io
import tempfile
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

import torch

import gptspeed
from common.display.plot import new_axes, save_chart
from common.flags.parser import build_parser, given_flags
from common.support.errors import UserError

from .launch import TUNED, progress, table, train

# The byte tokenizer and a short context keep emulated formats bearable.
FLAGS = ["--preset", "tiny", "--tokenizer", "bytes", "--context-length", "64", "--no-save"]
FLAGS += ["--eval-every", "20", "--eval-tokens", "8192", "--sample-tokens", "0"]
CAST = "model cast to bf16"


def compare_precisions(args: Namespace, chart: Path) -> dict:
    flags = [*FLAGS, "--device", args.device, "--steps", str(args.steps or 200)]
    flags += ["--data", *args.data] if args.data else []
    curves: dict[str, dict[int, float]] = {}
    for name in ("fp32", "bf16", "fp16", "fp8"):
        progress(f"training in {name}")
        try:
            lines = train(TUNED, [*flags, "--precision", name])["metrics"]
            curves[name] = {line["step"]: line["val_loss"] for line in lines if "val_loss" in line}
        except UserError as error:
            if name == "fp32":
                raise
            print(f"{name} did not run: {error}")
    progress(f"training with the {CAST}")
    curves[CAST], frozen_gains = train_cast_model(flags)

    last = max(curves["fp32"])
    rows = [
        (name, f"{curve[last]:.4f}", f"{curve[last] / curves['fp32'][last] - 1:+.2%}")
        for name, curve in curves.items()
    ]
    print(f"\n{table(('Precision', f'Validation loss, step {last}', 'Against fp32'), rows)}\n")
    print(f"With the {CAST}, {frozen_gains:.0%} of the LayerNorm gains ended at exactly 1.")
    _draw(curves, chart)
    print(f"Written: {chart}", flush=True)
    return {"curves": curves, "frozen_gains": frozen_gains}


def train_cast_model(flags: list[str]) -> tuple[dict[int, float], float]:
    """The curve, and the share of gains that never moved. The cast is an edit to 01's model."""
    layers: list[torch.nn.Module] = []

    def cast(model: torch.nn.Module) -> None:
        layers.extend(model.to(torch.bfloat16).modules())

    # No autocast, and none of the speed-ups that expect fp32 weights.
    plain: dict = {"precision": "fp32", "chunked_loss": False, "tuned_kernels": False}
    settings = given_flags(build_parser("train"), flags) | plain
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        curve = gptspeed.train(edit=cast, out=folder, **settings).val_losses
    gains = torch.cat([layer.weight for layer in layers if isinstance(layer, torch.nn.LayerNorm)])
    return curve, (gains == 1).float().mean().item()


def _draw(curves: dict[str, dict[int, float]], path: Path) -> None:
    axes = new_axes()
    for (name, curve), marker in zip(curves.items(), "osx+^", strict=False):
        steps = [step for step in curve if step]  # the untrained loss would squash the rest
        axes.plot(steps, [curve[step] for step in steps], marker=marker, linewidth=1, label=name)
    axes.set(xlabel="Step", ylabel="Validation loss (nats a byte)")
    axes.legend(frameon=False)
    axes.grid(alpha=0.2)
    save_chart(axes, path)
