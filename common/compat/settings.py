"""Release 0.1's settings.py and plan.py, whose functions filled in the flags in place."""

import math
from argparse import Namespace
from dataclasses import replace
from typing import Any

from ..config import PRESETS, RECIPES, ModelConfig, RunConfig, Speedups
from ..distributed import World
from ..measure.memory import total_bytes
from ..planning import defaults, resume
from ..planning.defaults import MAX_DEFAULT_EPOCHS, check_context
from ..planning.memory import CPU_MICRO_BATCH_TOKENS, MemoryModel, divisors
from ..planning.speedups import reuses_memory
from ..planning.timing import Machine
from ..precision import Precision
from ..support.allocator import reuse_freed_memory
from ..support.errors import UserError
from . import options as second_release
from .options import as_options

FINE_TUNING = {"lr": 5e-5, "dropout": 0.1, "context_length": 256, "batch_size": 4, "steps": 1000}
MEMORY_SHARE = 0.8  # that a default may plan to use: the estimate is rough
FIXED_ON_RESUME = ("preset", "context_length", "batch_size", "seed", "optimizer", "recipe")
_DEFAULTED = ("lr", "dropout", "clip", "weight_decay", "steps", "warmup_steps", "eval_every")


def _fill(args: Namespace, **values: object) -> None:
    vars(args).update({k: v for k, v in values.items() if getattr(args, k, "absent") is None})


def inherit(args: Namespace, saved: RunConfig) -> None:
    kept = vars(resume.inherit(as_options(args), saved, {}, ranks=1))
    left_open = ("n_heads", *resume.SHAPE, *(resume.CUT_BY_A_DRY_RUN if saved.dry_run else ()))
    _fill(args, **{name: value for name, value in kept.items() if name not in left_open})


def default_preset(args: Namespace, precision: Precision, world: World) -> str:
    if precision.hardware.backend == "cpu":
        return "tiny"
    # The built-in corpus is only three batches of 124m's, too little to be worth such a model.
    roomy = precision.hardware.is_gpu and min(world.gather(total_bytes(world.device))) > 12e9
    return "124m" if roomy and args.data else "small"


def fill_defaults(args: Namespace) -> None:
    _fill(args, recipe="tuned", optimizer="adamw", weight_decay=0.1, seed=123, eval_tokens=65_536)
    recipe, preset = RECIPES[args.recipe], None if args.init_from else args.preset
    base = vars(PRESETS[preset]) | {"dropout": 0.0} if preset else FINE_TUNING
    _fill(args, batch_size=base["batch_size"], dropout=recipe.dropout or base["dropout"])
    _fill(args, clip=recipe.clip, lr=defaults.default_lr(args.recipe, preset, args.optimizer, None))


def check_batch(args: Namespace, world: World) -> None:
    defaults.check_batch(args.batch_size, args.micro_batch_size, world.size)


def model_shape(args: Namespace, loaded: ModelConfig | None, vocab_size: int) -> ModelConfig:
    model, args.context_length = defaults.choose_shape(as_options(args), loaded, vocab_size, None)
    return replace(model, drop_rate=args.dropout)


def fill_length(args: Namespace, windows: int) -> None:
    options, steps_per_epoch = as_options(args), windows / args.batch_size
    most = defaults.FINE_TUNING.steps if args.init_from else PRESETS[args.preset].steps
    usual = min(most, math.ceil(MAX_DEFAULT_EPOCHS * steps_per_epoch))
    steps = defaults.count_steps(options, steps_per_epoch, usual)
    vars(args).update(defaults.length_settings(options, args.recipe, steps))
    args.eval_tokens = args.context_length if args.dry_run else args.eval_tokens


def fit_micro_batch(
    args: Namespace, model: ModelConfig, speedups: Speedups, precision: Precision, world: World
) -> tuple[int, bool]:
    """The size to use, and whether it would fit with an unchunked loss too."""
    machine, shape = Machine.of(precision, world), (model, args.context_length, args.batch_size)
    memory = MemoryModel(as_options(args), *shape, False, machine)
    size = memory.share if args.script == "orig" else memory.fit(speedups)[0]
    if shortage := memory.shortage(size, speedups):
        fitting = memory.largest(speedups)
        remedy = smaller_batch_advice(args.script, fitting) if fitting else memory.remedy(speedups)
        raise UserError(f"{shortage} {remedy}")
    unchunked = memory.needs(size, replace(speedups, chunked_loss=False))
    return size, unchunked <= MEMORY_SHARE * machine.memory_bytes


def smaller_batch_advice(script: str, size: int) -> str:
    if script == "orig":
        return f"Use --batch-size {size}, or 01 with --micro-batch-size {size}."
    return f"Use --micro-batch-size {size}, which gives the same result in less memory."


class Plan(second_release.Plan):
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
        made = as_options(args), cfg, precision, world, folder, data
        super().__init__(*made, tokenizer=tokenizer, weights=weights, saved=saved)
        self.args, self.notes = args, (("Compile", compile_reason),)


def plan_run(args: Namespace, precision: Precision, world: World) -> second_release.Plan:
    if reuses_memory(as_options(args), precision):
        reuse_freed_memory()
    made = second_release.plan_run(args, precision, world)
    chosen = resume.as_flags(made.cfg)
    vars(args).update({n: chosen[n] for n in (*FIXED_ON_RESUME, *_DEFAULTED, "eval_tokens")})
    if args.script != "orig":
        return made
    # That 00's loop takes the batch in one pass, or not at all.
    size, _ = fit_micro_batch(args, made.cfg.model, made.cfg.speedups, precision, world)
    made.data.micro_batch_size = size
    made.cfg = replace(made.cfg, micro_batch_size=size)
    made.options = replace(made.options, micro_batch_size=size)
    return made
