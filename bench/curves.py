"""Loss curves from one seed in each precision, and with the whole model cast to bf16."""

import tempfile
from argparse import Namespace
from pathlib import Path

import torch
import torch.nn.functional as F

from common.building.architectures import initial_model
from common.display.plot import new_axes, save_chart
from common.distributed import one_process
from common.flags.parser import parse_options
from common.kernels.apply import apply_speedups
from common.measure.evaluate import evaluate
from common.optim import build_optimizer, learning_rate
from common.planning.plan import plan_run
from common.precision import choose_precision, detect_hardware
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
    """01 never casts its weights, so the mistake needs a loop of its own."""
    with tempfile.TemporaryDirectory() as folder:
        args = parse_options("train", [*flags, "--out", folder, "--precision", "bf16"])
        with one_process(args.device) as world:
            precision = choose_precision(detect_hardware(world.device), "bf16")
            plan = plan_run(args, precision, world)
            plan.folder.release()
    cfg, data = plan.cfg, plan.data
    model = initial_model(cfg)
    apply_speedups(model, cfg.speedups, precision)
    model.to(world.device, torch.bfloat16)
    optimizer = build_optimizer(model, cfg, precision)
    curve = {}
    for step in range(1, cfg.steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, cfg)
        [(inputs, targets)] = data.micro_batches(step)
        F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.clip)
        optimizer.step()
        optimizer.zero_grad()
        if step % cfg.eval_every == 0 or step == cfg.steps:
            scoring = cfg.context_length, precision, world, cfg.batch_size, cfg.eval_tokens
            curve[step] = evaluate(model, data.validation, *scoring).loss
    norms = (m for m in model.modules() if isinstance(m, torch.nn.LayerNorm))
    return curve, (torch.cat([norm.weight for norm in norms]) == 1).float().mean().item()


def _draw(curves: dict[str, dict[int, float]], path: Path) -> None:
    axes = new_axes()
    for (name, curve), marker in zip(curves.items(), "osx+^", strict=False):
        steps = [step for step in curve if step]  # the untrained loss would squash the rest
        axes.plot(steps, [curve[step] for step in steps], marker=marker, linewidth=1, label=name)
    axes.set(xlabel="Step", ylabel="Validation loss (nats a byte)")
    axes.legend(frameon=False)
    axes.grid(alpha=0.2)
    save_chart(axes, path)
