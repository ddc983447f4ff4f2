"""In 0.1, plan_run also tuned the allocator, and filled in the flags that it was given."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from ..distributed import World
from ..planning.resume import as_flags
from ..planning.speedups import reuses_memory
from ..planning.values import Start
from ..precision import Precision
from ..support.allocator import reuse_freed_memory
from . import run_plan
from .options import as_options
from .settings import fit_micro_batch

FILLED = ["preset", "recipe", "batch_size", "context_length", "lr", "dropout", "clip", "seed"]
FILLED += ["weight_decay", "optimizer", "eval_tokens", "eval_every", "steps", "warmup_steps"]


class Plan(run_plan.Plan):
    def __init__(
        self,
        args: Any,
        cfg: Any,
        precision: Any,
        world: Any,
        folder: Any,
        tokenizer: Any,
        data: Any,
        weights: Any,
        saved: Any,
        compile_reason: str,
    ) -> None:
        start = Start(tokenizer, weights and cfg.model, weights, saved)
        notes = (("Compile", compile_reason),)
        super().__init__(as_options(args), start, cfg, precision, world, folder, data, None, notes)
        self.args = args


def plan_run(args: Namespace, precision: Precision, world: World) -> run_plan.Plan:
    if reuses_memory(as_options(args), precision):
        reuse_freed_memory()
    made = run_plan.plan_run(args, precision, world)
    vars(args).update({name: as_flags(made.cfg)[name] for name in FILLED})
    if args.script != "orig":
        return made
    # That 00's loop takes the batch in one pass, or not at all.
    size, _ = fit_micro_batch(args, made.cfg.model, made.cfg.speedups, precision, world)
    made.data.micro_batch_size = size
    made.cfg = replace(made.cfg, micro_batch_size=size)
    made.options = replace(made.options, micro_batch_size=size)
    return made
