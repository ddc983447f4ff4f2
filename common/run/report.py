"""The lines that a run begins with."""

import platform

import torch

from .. import __version__
from ..config import RECIPES, RunConfig
from ..fp8_linear import describe_fp8
from ..measure.audit import Audit
from ..measure.flops import count_parameters
from ..measure.probe import probe_report
from ..model import GPTModel
from .plan import Plan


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
        ("Speed-ups", ", ".join(_acting_speedups(cfg, world.device)) or "none"),
        ("Compile", plan.compile_reason),
        ("Run folder", plan.folder.path),
    ]
    return "\n".join([precision.describe(), *(row(label, text) for label, text in rows if text)])


def _acting_speedups(cfg: RunConfig, device: torch.device) -> list[str]:
    """Those that are on, less those that have nothing to act on in this run's steps."""
    on, dropout = cfg.speedups, cfg.model.drop_rate
    idle = {
        "fast_dropout": not dropout,
        "fused_attention": dropout and device.type != "cuda",
        "recompute_gelu": on.compile or on.activation_checkpointing,
    }
    return [
        name.replace("_", "-") for name, value in vars(on).items() if value and not idle.get(name)
    ]
