"""0.1's functions, which filled in the flags in place. planning/ has taken over their job."""

import math
from argparse import Namespace
from dataclasses import replace

from ..config import PRESETS, RECIPES, ModelConfig, RunConfig, Speedups
from ..distributed import World
from ..measure.memory import estimate_bytes, gigabytes, total_bytes
from ..planning import defaults, resume
from ..planning.defaults import MAX_DEFAULT_EPOCHS, check_context
from ..planning.memory import CPU_MICRO_BATCH_TOKENS, divisors
from ..precision import Precision
from ..support.errors import UserError
from .options import as_options

FINE_TUNING = {"lr": 5e-5, "dropout": 0.1, "context_length": 256, "batch_size": 4, "steps": 1000}
MEMORY_SHARE = 0.8  # that a default may plan to use: the estimate is rough
FIXED_ON_RESUME = ("preset", "context_length", "batch_size", "seed", "optimizer", "recipe")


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
    total = min(world.gather(total_bytes(world.device, world.local_size)))
    share = args.batch_size // world.size

    def needs(size: int, speedups: Speedups = speedups) -> int:
        device = world.device.type
        return estimate_bytes(model, speedups, args.context_length, size, precision.dtype, device)

    fitting = [size for size in divisors(share) if needs(size) <= MEMORY_SHARE * total] or [1]
    if args.script == "orig":
        size = share
    elif args.micro_batch_size:
        size = min(args.micro_batch_size, share)
    elif world.device.type == "cpu":
        size = max(
            n for n in fitting if n == 1 or n * args.context_length <= CPU_MICRO_BATCH_TOKENS
        )
    else:
        size = fitting[-1]
    if needs(size) > total:
        if needs(1) <= total:
            remedy = smaller_batch_advice(args.script, fitting[-1])
        elif needs(1, replace(speedups, activation_checkpointing=True)) <= total:
            remedy = "Use 01's --activation-checkpointing, or a smaller --preset."
        else:
            remedy = "Use a smaller --preset or --context-length."
        raise UserError(
            f"This run needs about {gigabytes(needs(size))} of memory at {size} sequence(s) a "
            f"pass, and {precision.hardware.name} has {gigabytes(total)} for it. {remedy}"
        )
    return size, needs(size, replace(speedups, chunked_loss=False)) <= MEMORY_SHARE * total


def smaller_batch_advice(script: str, size: int) -> str:
    if script == "orig":
        return f"Use --batch-size {size}, or 01 with --micro-batch-size {size}."
    return f"Use --micro-batch-size {size}, which gives the same result in less memory."
