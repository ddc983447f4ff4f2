"""What a run says about itself: the lines at its start, and the summary at its end."""

import platform
from dataclasses import asdict

import torch

from . import __version__
from .audit import Audit
from .config import RECIPES
from .flops import count_parameters, flops_per_token, known_peak
from .fp8_linear import describe_fp8
from .memory import gigabytes
from .metrics import FORMAT_VERSION
from .model import GPTModel
from .plan import Plan
from .probe import matmul_in, matmul_rate, probe_report


def row(label: str, text: object) -> str:
    return f"{label:<14} {text}"


def versions() -> dict[str, str]:
    return {
        "gptspeed": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "system": f"{platform.system()} {platform.machine()}",
    }


def opening_report(plan: Plan, model: GPTModel, audit: Audit) -> str:
    cfg, precision, world, data = plan.cfg, plan.precision, plan.world, plan.data
    shape = cfg.model
    passes = cfg.batch_size // world.size // cfg.micro_batch_size
    decay = ", cosine decay" if RECIPES[cfg.recipe].decay_lr else ""
    switched_on = [name.replace("_", "-") for name, on in vars(cfg.speedups).items() if on]
    rows = [
        ("Measured", audit.describe(precision)),
        ("fp8 layers", describe_fp8(model) if precision.name == "fp8" else ""),
        ("Warning", probe_report(precision, world.device, cfg.speedups.onednn)),
        ("Note", world.note),
        (
            "Model",
            f"{cfg.preset or cfg.init_from}: {count_parameters(shape):,} parameters, "
            f"{shape.n_layers} layers, {shape.n_heads} heads, width {shape.emb_dim}",
        ),
        ("Data", f"{data.corpus.label}: {len(data.corpus.tokens):,} tokens ({cfg.tokenizer})"),
        *[("", note) for note in data.corpus.notes],
        (
            "Batch",
            f"{cfg.batch_size} x {cfg.context_length} tokens a step: {world.size} rank(s) x "
            f"{passes} pass(es) x {cfg.micro_batch_size} sequence(s)",
        ),
        (
            "Training",
            f"{cfg.steps:,} steps ({cfg.steps * cfg.batch_size / data.windows:.2g} epochs), "
            f"{cfg.optimizer} at {cfg.lr:g}{decay}, dropout {shape.drop_rate:g}",
        ),
        ("Speed-ups", ", ".join(switched_on) or "none"),
        ("Compile", plan.compile_reason),
        ("Run folder", plan.folder.path),
    ]
    return "\n".join([precision.describe(), *(row(label, text) for label, text in rows if text)])


def utilisation(plan: Plan, tokens_per_second: float) -> dict:
    """MFU against the card's known peak, else against a matmul timed now, else none."""
    cfg, precision, device = plan.cfg, plan.precision, plan.world.device
    achieved = tokens_per_second * flops_per_token(cfg.model, cfg.context_length) / plan.world.size
    peak, basis = known_peak(precision), "the card's dense peak"
    if peak is None and not precision.emulated and precision.name != "fp8":
        peak = matmul_rate(matmul_in(precision, cfg.speedups.onednn), device, precision.dtype)
        basis = "a matmul rate measured just now"
    if peak is None or achieved > peak:  # then the measurement was disturbed, and is no limit
        return {"model_flops_per_second": achieved, "mfu": None}
    return {
        "model_flops_per_second": achieved,
        "mfu": achieved / peak,
        "mfu_basis": f"{peak / 1e12:.3g} TFLOP/s, {basis}",
    }


def describe_run(plan: Plan, audit: Audit) -> dict:
    """The part of summary.json that says what was run, and on what."""
    precision = plan.precision
    return {
        "format_version": FORMAT_VERSION,
        "corpus_tokens": len(plan.data.corpus.tokens),
        "parameters": count_parameters(plan.cfg.model),
        "settings": asdict(plan.cfg),
        "versions": versions(),
        "hardware": asdict(precision.hardware)
        | {"ranks": plan.world.size, "threads": torch.get_num_threads()},
        "precision": {
            "name": precision.name,
            "dtype": str(precision.dtype),
            "tf32": precision.tf32,
            "loss_scaling": precision.loss_scaling,
            "emulated": precision.emulated,
            "measured_flop_shares": audit.shares(),
        },
    }


def closing_report(summary: dict, memory_kind: str) -> str:
    aside = ", ".join(f"{name} {time:.1f} s" for name, time in summary["other_seconds"].items())
    skipped = f"{summary['skipped_steps']} step(s), whose fp16 gradients overflowed"
    rows = [
        ("Validation", f"loss {summary['val_loss']:.4f} after {summary['steps']:,} steps"),
        (
            "Speed",
            f"{summary['tokens_per_second']:,.0f} tokens/s: "
            f"{summary['tokens']:,} tokens in {summary['train_seconds']:.1f} s of training",
        ),
        ("Off the clock", aside),
        ("MFU", summary["mfu"] and f"{summary['mfu']:.0%} of {summary['mfu_basis']}"),
        ("Skipped", summary["precision"]["loss_scaling"] and skipped),
        ("Peak memory", f"{gigabytes(summary['peak_memory_bytes'])} ({memory_kind})"),
    ]
    return "\n".join(row(label, text) for label, text in rows if text)
