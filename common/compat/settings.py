"""0.1's functions, which filled in the flags in place. planning/ has taken over their job."""

import math
from argparse import Namespace
from dataclasses import asdict, replace

from ..config import PRESETS, RECIPES, ModelConfig, RunConfig, Speedups
from ..distributed import World
from ..measure.memory import estimate_bytes, gigabytes, total_bytes
from ..planning import defaults
from ..planning.defaults import MAX_DEFAULT_EPOCHS, check_context
from ..planning.memory import CPU_MICRO_BATCH_TOKENS, divisors
from ..precision import Precision
from ..support.errors import UserError

FINE_TUNING = {"lr": 5e-5, "dropout": 0.1, "context_length": 256, "batch_size": 4, "steps": 1000}
MEMORY_SHARE = 0.8  # that a default may plan to use: the estimate is rough
# Changing one of these would change which text a step sees, or what the saved tensors mean.
FIXED_ON_RESUME = ("preset", "context_length", "batch_size", "seed", "optimizer", "recipe")


def inherit(args: Namespace, saved: RunConfig) -> None:
    """On resume, a flag left out keeps its old value, whatever this device's default is."""
    old = asdict(saved) | {"dropout": saved.model.drop_rate, "pad_vocab": saved.speedups.pad_vocab}
    changes = [
        f"--{name.replace('_', '-')} was {_shown(old[name])} and is now {getattr(args, name)}"
        for name in (*FIXED_ON_RESUME, "init_from", "pad_vocab")
        if getattr(args, name) not in (None, old[name])
    ]
    if changes:
        raise UserError(
            f"Cannot resume {args.out}: {'; '.join(changes)}. Use the earlier settings, "
            f"or start a new run from these weights with --init-from {args.out}."
        )
    not_inherited = {"micro_batch_size", "tokenizer", *(["steps"] if args.epochs else [])}
    if saved.dry_run:  # these were cut short, not chosen
        not_inherited |= {"steps", "warmup_steps", "eval_every", "eval_tokens"}
    for name in old.keys() & vars(args).keys() - not_inherited:
        if getattr(args, name) is None:
            setattr(args, name, old[name])


def default_preset(args: Namespace, precision: Precision, world: World) -> str:
    if precision.hardware.backend == "cpu":
        return "tiny"
    # The built-in corpus is only three batches of 124m's, too little to be worth such a model.
    roomy = precision.hardware.is_gpu and min(world.gather(total_bytes(world.device))) > 12e9
    return "124m" if roomy and args.data else "small"


def fill_defaults(args: Namespace) -> None:
    """Those that need no data. Call it once the preset is known."""
    args.recipe = args.recipe or "tuned"
    recipe = RECIPES[args.recipe]
    base = FINE_TUNING if args.init_from else {**vars(PRESETS[args.preset]), "dropout": 0.0}
    values = {
        "batch_size": base["batch_size"],
        "lr": recipe.lr or (args.optimizer == "muon" and base.get("muon_lr")) or base["lr"],
        "dropout": recipe.dropout or base["dropout"],
        "clip": recipe.clip,
        "weight_decay": 0.1,
        "optimizer": "adamw",
        "seed": 123,
        "eval_tokens": 65_536,
    }
    for name, value in values.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def check_batch(args: Namespace, world: World) -> None:
    defaults.check_batch(args.batch_size, args.micro_batch_size, world.size)


def model_shape(args: Namespace, loaded: ModelConfig | None, vocab_size: int) -> ModelConfig:
    """Also settles --context-length, which for loaded weights may be shorter than the model's."""
    if loaded is None:
        size = PRESETS[args.preset]
        args.context_length = args.context_length or size.context_length
        loaded = ModelConfig(
            vocab_size, args.context_length, size.emb_dim, size.n_heads, size.n_layers
        )
    default = min(loaded.context_length, int(FINE_TUNING["context_length"]))
    args.context_length = check_context(args.context_length or default, loaded)
    return replace(loaded, drop_rate=args.dropout)


def fill_length(args: Namespace, windows: int) -> None:
    """The settings that follow from the length of the text."""
    steps_per_epoch = windows / args.batch_size
    if args.dry_run:
        args.steps, args.eval_every, args.eval_tokens = 1, 0, args.context_length
    elif args.epochs:
        args.steps = max(math.ceil(round(args.epochs * steps_per_epoch, 6)), 1)
    elif args.steps is None:
        most = FINE_TUNING["steps"] if args.init_from else PRESETS[args.preset].steps
        args.steps = min(most, math.ceil(MAX_DEFAULT_EPOCHS * steps_per_epoch))
    if args.warmup_steps is None:
        args.warmup_steps = args.steps // 20 if RECIPES[args.recipe].decay_lr else 0
    if args.eval_every is None:
        args.eval_every = min(max(args.steps // 5, 10), 500)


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


def _shown(value: object) -> object:
    return "not given" if value is None else value
