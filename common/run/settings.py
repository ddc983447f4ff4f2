"""The defaults of the model's size, the batch and the run's length, from the text and the machine.

Each function takes the flags so far, and returns a copy with more of them filled in.
"""

import math
from argparse import Namespace
from dataclasses import replace

from ..config import PRESETS, RECIPES, ModelConfig, Speedups
from ..distributed import World
from ..formats.architectures import shape_problem
from ..measure.flops import flops_per_token
from ..measure.memory import estimate_bytes
from ..precision import choose_precision
from ..support.errors import UserError
from .machine import Machine
from .options import fill
from .trial import BUSY_TOKENS

MAX_DEFAULT_EPOCHS = 3  # a short text is learnt by heart soon after
FINE_TUNING = {"lr": 5e-5, "dropout": 0.1, "context_length": 256, "batch_size": 4, "steps": 1000}
WEIGHTS_PER_TOKEN = 10  # the most, in the blocks, that a default model has for each token of text
MOST_DEFAULT_MINUTES = 30  # a slower device gets a smaller default model
FEWEST_STEPS = 250  # a default batch grows only while three epochs still give this many


def default_preset(train_tokens: int, machine: Machine, world: World) -> str:
    """The largest that the text is worth, that fits even as 00 runs it, and that 01 trains soon
    enough in this device's best precision. So 00 and 01 agree."""
    at_its_best = replace(machine, precision=choose_precision(machine.precision.hardware))
    for name in () if machine.is_cpu else ("124m", "small"):
        size = PRESETS[name]
        model = ModelConfig(50257, size.context_length, size.emb_dim, size.n_heads, size.n_layers)
        needs = estimate_bytes(replace(model, drop_rate=0.1), Speedups(), size.context_length, 1)
        worth_it = 12 * size.n_layers * size.emb_dim**2 <= WEIGHTS_PER_TOKEN * train_tokens
        if not worth_it or needs > machine.usable_bytes:
            continue
        tokens = size.steps * size.batch_size * size.context_length
        rate = at_its_best.flops_per_second(model, world) or math.inf
        minutes = tokens * flops_per_token(model, size.context_length) / rate / 60
        # A Mac's GPU also draws its screen, so a default run there stays short.
        if minutes <= MOST_DEFAULT_MINUTES / (1 if machine.precision.hardware.is_gpu else 3):
            return name
    return "tiny"


def with_shape(args: Namespace, loaded: ModelConfig | None) -> Namespace:
    """For loaded weights, --context-length may be shorter than the model's."""
    if loaded:
        args = fill(args, {"context_length": min(loaded.context_length, 256)})
        check_context(args.context_length, loaded)
        return args
    size = vars(PRESETS[args.preset or "tiny"])
    args = fill(args, {n: size[n] for n in ("n_layers", "emb_dim", "n_heads", "context_length")})
    args = fill(args, {"tie_head": False, "arch": "gpt2"})
    if problem := shape_problem(args.emb_dim, args.n_heads, args.arch):
        raise UserError(problem)
    return args


def model_config(args: Namespace, loaded: ModelConfig | None, vocab_size: int) -> ModelConfig:
    if not loaded:
        sizes = vocab_size, args.context_length, args.emb_dim, args.n_heads, args.n_layers
        loaded = ModelConfig(*sizes, tie_head=args.tie_head, arch=args.arch)
    return replace(loaded, drop_rate=args.dropout or 0.0)


def check_context(context_length: int, model: ModelConfig) -> int:
    if context_length > model.context_length:
        raise UserError(
            f"--context-length {context_length} is more than the {model.context_length} positions "
            f"that this model has. Use {model.context_length} or fewer."
        )
    return context_length


def with_recipe(args: Namespace) -> Namespace:
    recipe = RECIPES[args.recipe]
    return fill(
        args,
        {
            "lr": default_lr(args.recipe, args.preset, args.optimizer, args.emb_dim),
            "dropout": recipe.dropout or (FINE_TUNING["dropout"] if args.init_from else 0.0),
            "schedule": "cosine" if recipe.decay_lr else "constant",
            "final_lr_share": 0.1,
            "clip": recipe.clip,
            "weight_decay": 0.1,
            "optimizer": "adamw",
            "shift_windows": False,
            "seed": 123,
            "eval_tokens": 65_536,
            "keep_every": 0,
        },
    )


def default_lr(recipe: str, preset: str | None, optimizer: str | None, width: int | None) -> float:
    """`width` is None for a model that is being fine-tuned."""
    if recipe == "modern" and width:
        return float(f"{0.01 * math.sqrt(128 / width):.2g}")
    base = vars(PRESETS[preset]) if preset else FINE_TUNING
    return RECIPES[recipe].lr or (optimizer == "muon" and base.get("muon_lr")) or base["lr"]


def with_given_batch(args: Namespace, ranks: int) -> Namespace:
    """Turns --batch-tokens into sequences, and refuses a batch that cannot be shared out."""
    if args.batch_tokens and args.context_length:
        unit = args.context_length * ranks
        if args.batch_tokens % unit:
            raise UserError(
                f"--batch-tokens {args.batch_tokens} is not a whole number of sequences of "
                f"{args.context_length} tokens for each of {ranks} rank(s). The nearest that is: "
                f"--batch-tokens {max(round(args.batch_tokens / unit), 1) * unit}."
            )
        args = fill(args, {"batch_size": args.batch_tokens // args.context_length})
    if args.batch_size:
        check_batch(args.batch_size, args.micro_batch_size, ranks)
    return args


def check_batch(batch_size: int, micro: int | None, ranks: int) -> None:
    share, left_over = divmod(batch_size, ranks)
    if left_over:
        raise UserError(
            f"--batch-size {batch_size} counts the sequences of all ranks, and does not "
            f"divide among {ranks}. Use --batch-size {(share + 1) * ranks}, "
            f"or {_list(divisors(batch_size))} ranks."
        )
    if micro and (micro > batch_size or share % min(micro, share)):
        raise UserError(
            f"--micro-batch-size {micro} does not divide the {share} sequences that each rank "
            f"takes of --batch-size {batch_size}. Use {_list(divisors(share))}."
        )


def default_batch(args: Namespace, base: int, most: float, machine: Machine) -> int:
    """`base` is what one CPU takes. On a GPU the batch grows until it keeps the GPU busy, but not
    past `most` sequences. Each rank gets a power of two, so that its passes can be halved."""
    share = 2 ** math.ceil(math.log2(max(base / machine.ranks, 1)))
    while (
        machine.precision.hardware.is_gpu
        and share * args.context_length < BUSY_TOKENS
        and 2 * share * machine.ranks <= most
    ):
        share *= 2
    return share * machine.ranks


def with_batch_and_length(args: Namespace, train_tokens: int, machine: Machine) -> Namespace:
    """Leaves the steps open if --minutes is to set them."""
    base = vars(PRESETS[args.preset]) if args.preset else FINE_TUNING
    windows = (train_tokens - 1) // args.context_length
    cpu_batch = args.batch_size or int(base["batch_size"])
    sequences = MAX_DEFAULT_EPOCHS * windows
    batch_size = default_batch(args, cpu_batch, sequences / FEWEST_STEPS, machine)
    args = fill(args, {"batch_size": batch_size})
    check_batch(args.batch_size, args.micro_batch_size, machine.ranks)
    if args.dry_run:
        brief = {"steps": 1, "eval_every": 0, "eval_tokens": args.context_length, "minutes": None}
        return Namespace(**vars(args) | brief)
    if args.epochs:
        steps = max(math.ceil(round(args.epochs * windows / args.batch_size, 6)), 1)
        return fill(args, {"steps": steps})
    if args.minutes:
        return args
    steps = math.ceil(sequences / args.batch_size)
    if not args.init_from:  # a fresh model needs its steps, even if many ranks make more epochs
        steps = max(steps, min(FEWEST_STEPS, math.ceil(sequences / cpu_batch)))
    return fill(args, {"steps": min(base["steps"], steps)})


def with_intervals(args: Namespace) -> Namespace:
    """The settings that follow from the number of steps."""
    warmup = args.steps // 20 if RECIPES[args.recipe].decay_lr else 0
    return fill(args, {"warmup_steps": warmup, "eval_every": min(max(args.steps // 5, 10), 500)})


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _list(numbers: list[int]) -> str:
    return " or ".join(", ".join(map(str, numbers[:8])).rsplit(", ", 1))
