"""In 0.1, plan_run also tuned the allocator, and filled in the flags that it was given."""

from argparse import Namespace
from dataclasses import replace

from ...distributed import World
from ...kernels.allocator import reuse_freed_memory
from ...precision import Precision
from ...run import plan
from ...run.options import parse_options
from ...run.plan import Plan
from ...run.resume import as_flags
from ...run.speedups import reuses_memory
from .settings import fit_micro_batch


def plan_run(args: Namespace, precision: Precision, world: World) -> Plan:
    if reuses_memory(args, precision):
        reuse_freed_memory()
    flags = Namespace(**vars(parse_options("ddp", [])) | vars(args))
    made = plan.plan_run(flags, precision, world)
    filled: tuple[str, ...] = (
        "preset",
        "recipe",
        "batch_size",
        "context_length",
        "lr",
        "dropout",
        "clip",
        "seed",
    )
    filled += ("weight_decay", "optimizer", "eval_tokens", "eval_every", "steps", "warmup_steps")
    for namespace in (args, flags):
        vars(namespace).update({name: as_flags(made.cfg)[name] for name in filled})
    if flags.script == "orig":  # its loop takes the batch in one pass, or not at all
        size, _ = fit_micro_batch(flags, made.cfg.model, made.cfg.speedups, precision, world)
        made.cfg = made.data.cfg = replace(made.cfg, micro_batch_size=size)
        flags.micro_batch_size = size
    return made
