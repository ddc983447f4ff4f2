"""Choose what a run learns: the model's shape, the batch, the length and the optimizer.

Each setting is the flag if that was given, and otherwise follows from the recipe, the text and the
machine. docs/options.md states these rules in words.
"""

import glob
import math
from dataclasses import fields, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from .. import copying
from ..building.architectures import shape_problem
from ..config import PRESETS, RECIPES, ModelConfig, Preset, RunConfig, Speedups
from ..distributed import World
from ..flags.options import Options
from ..measure.flops import count_parameters, flops_per_token
from ..measure.memory import estimate_bytes
from ..precision import choose_precision
from ..support.errors import UserError
from ..text.dataset import Dataset
from ..text.request import DataRequest
from . import modern
from .memory import divisors
from .timing import BUSY_TOKENS, Machine
from .values import Start

T = TypeVar("T")
MAX_DEFAULT_EPOCHS = 3  # a short text is learnt by heart soon after
FINE_TUNING = Preset(0, 0, 0, context_length=256, batch_size=4, lr=5e-5, steps=1000)
FINE_TUNING_DROPOUT = 0.1
# docs/fine-tuning.md says how these were chosen.
LORA_LR, INSTRUCTION_BATCH, INSTRUCTION_EPOCHS, INSTRUCTION_CONTEXT = 1e-3, 8, 2, 2048
WEIGHTS_PER_TOKEN = 10  # the most, in the blocks, that a default model has for each token of text
MOST_DEFAULT_MINUTES = 30  # a slower device gets a smaller default model
FEWEST_STEPS = 250  # a default batch grows only while three epochs still give this many
MOST_LISTED_WINDOWS = 2**23  # a shuffled list of more would take over 67 MB
STRETCHES = 20  # of the schedule, under --minutes: see run/pace.py


def choose_settings(
    options: Options,
    start: Start,
    request: DataRequest,
    dataset: Dataset,
    budget: modern.Budget | None,
    machine: Machine,
    world: World,
) -> RunConfig:
    """`budget` is there only when the modern recipe is choosing the settings of a new run.

    The speed-ups and the micro-batch are left open, and so are the steps if they must fill minutes.
    """
    name, preset = options.recipe or "tuned", options.preset
    recipe, train_tokens = RECIPES[name], len(dataset.train)
    if not preset and not start.loaded and not budget:
        preset = "tiny" if request.instructions else default_preset(train_tokens, machine, world)
    options, base = replace(options, preset=preset), PRESETS[preset] if preset else FINE_TUNING
    model, context = choose_shape(options, start.loaded, start.tokenizer.vocab_size, budget)
    copies = modern.teaches_copying(options, model, start, dataset, budget)
    if copies and not start.loaded:
        context = options.context_length or context * copying.PIECES
        model = replace(model, context_length=context, rope_base=copying.ROPE_BASE)
    windows = dataset.sequences(context)
    optimizer = options.optimizer or ("muon" if budget else "adamw")
    lr = default_lr(name, preset, optimizer, None if start.loaded else model.emb_dim)
    lr = options.lr or (LORA_LR if model.lora_rank else lr)
    # Dropout keeps a short text from being learnt by heart. But open models never met any.
    on_a_text = options.init_from and not request.instructions and not model.lora_rank
    is_open = model.arch in ("llama", "qwen2") or model.n_kv_heads or model.hidden_dim
    dropout = recipe.dropout or (FINE_TUNING_DROPOUT if on_a_text and not is_open else 0.0)
    soften, has_tricks, clip = 1.0, False, recipe.clip
    weight_decay, asked_batch = 0.1, given_batch(options, context, machine.ranks)

    if budget:
        window = copying.mean_window(context) if copies else context
        affordable = budget.flops / flops_per_token(model, window) / train_tokens
        epochs = options.epochs or min(affordable, modern.MOST_EPOCHS)
        most = epochs * windows / (options.steps or modern.FEWEST_STEPS)
        most = min(most, windows / modern.FEWEST_STEPS_AN_EPOCH)
        smallest = base.batch_size if preset else budget.size.batch_size
        smallest //= copying.PIECES if copies else 1  # its windows are so many times as long
        batch = asked_batch or default_batch(options, smallest, context, most, machine)
        steps = math.ceil(epochs * windows / batch)
        epochs = options.steps * batch / windows if options.steps else epochs
        if not options.init_from:  # fine-tuning keeps its gentler defaults
            dropout, weight_decay = modern.regularisation(epochs, windows / batch, lr, copies)
            has_tricks = not preset and count_parameters(model) <= modern.MOST_WEIGHTS_FOR_TRICKS
            soften = modern.softening(epochs) if modern.overfits(model, epochs) else 1.0
            if modern.is_plain_and_small(options, budget, model) and not copies:
                model = replace(model, tie_head=bool(options.tie_head))
                clip = 0.0 if optimizer == "muon" else clip  # Muon sets its own update's size
    elif request.instructions:
        batch = asked_batch or default_batch(options, INSTRUCTION_BATCH, context, 0, machine)
        windows = batch * math.ceil(windows / batch)  # an epoch's last batch may be short
        steps = windows // batch * (INSTRUCTION_EPOCHS if windows // batch <= base.steps else 1)
    else:
        sequences = MAX_DEFAULT_EPOCHS * windows
        most = sequences / FEWEST_STEPS
        batch = asked_batch or default_batch(options, base.batch_size, context, most, machine)
        steps = math.ceil(sequences / batch)
        if not options.init_from:  # a fresh model needs its steps, even if that makes more epochs
            on_one_cpu = math.ceil(sequences / (asked_batch or base.batch_size))
            steps = max(steps, min(FEWEST_STEPS, on_one_cpu))
        steps = min(steps, base.steps)

    minutes = None if options.dry_run else options.minutes or (budget and budget.minutes)
    steps = count_steps(options, windows / batch, default=0 if minutes else steps)
    pace, many_windows = tuple(options.pace or ()), windows > MOST_LISTED_WINDOWS
    has_ending = has_tricks and not options.target_loss  # which may stop the run before its end
    defaults = dict.fromkeys(("preset", "init_from", "encoding", "save_every")) | {
        "seed": 123,
        "schedule": "linear" if budget else "cosine" if recipe.decay_lr else "constant",
        "final_lr_share": 0.0 if budget else 0.1,
        "weight_decay": weight_decay,
        "clip": clip,
        "shift_windows": bool(budget),
        "share_spelling": has_tricks and bool(start.tokenizer.merges),
        "average_weights": has_ending,
        "soften": soften if has_ending else 1.0,
        "eval_tokens": 65_536,
    }
    # A flag goes straight into the setting of its name, unless that is worked out below.
    flags = vars(options) | vars(request)
    given = {f.name: flags[f.name] for f in fields(RunConfig) if flags.get(f.name) is not None}
    given |= {n: list(map(absolute, given[n])) for n in ("data", "val_data", "instructions")}
    worked_out = length_settings(options, name, steps) | {
        "model": replace(model, drop_rate=first_given(options.dropout, dropout)),
        "speedups": Speedups(),
        "text_field": list(request.text_field),
        "prompt_field": list(request.prompt_field),
        "tokenizer": start.tokenizer.name,
        "vocab_size": modern.vocab_to_learn(options, budget),
        "context_length": context,
        "batch_size": batch,
        "micro_batch_size": batch // machine.ranks,
        "minutes": minutes or None,
        "recipe": name,
        "teach_copying": copies,
        "optimizer": optimizer,
        "lr": lr,
        "computed_order": start.saved.cfg.computed_order if start.saved else many_windows,
        "pace": pace if pace[-1:] == (steps,) else (),  # it was made for a run of that length
        "precision": machine.precision.name,
        "device_type": machine.precision.hardware.device_type,
    }
    settings: dict = defaults | given | worked_out
    cfg = RunConfig(**settings)
    return replace(cfg, eval_tokens=context) if options.dry_run else cfg


def absolute(name: str) -> str:
    """A path or a pattern that means the same in any working directory. Other names stay."""
    if Path(name).exists():
        return str(Path(name).resolve())
    is_pattern = "://" not in name and glob.escape(name) != name and not name.startswith("~")
    return str(Path(glob.escape(str(Path.cwd())), name)) if is_pattern else name


def first_given(value: T | None, default: T) -> T:
    """Unlike `value or default`, this keeps a 0 or a False that was asked for."""
    return default if value is None else value


def count_steps(options: Options, steps_per_epoch: float, default: int) -> int:
    if options.dry_run:
        return 1
    if options.epochs:
        return max(math.ceil(round(options.epochs * steps_per_epoch, 6)), 1)
    return options.steps or default


def length_settings(options: Options, recipe: str, steps: int) -> dict:
    """The steps, and the settings that follow from them."""
    warmup_steps = first_given(options.warmup_steps, steps // 20 if RECIPES[recipe].decay_lr else 0)
    eval_every = first_given(options.eval_every, min(max(steps // 5, 10), 500))
    eval_every = 0 if options.dry_run else eval_every
    return {"steps": steps, "warmup_steps": warmup_steps, "eval_every": eval_every}


def fill_minutes(
    cfg: RunConfig, options: Options, dataset: Dataset, seconds_per_step: float
) -> tuple[RunConfig, str]:
    """The settings with as many steps as fit into their minutes, and a note that says so."""
    steps = max(round(60 * (cfg.minutes or 0) / seconds_per_step), 1)
    note = (
        f"at about {seconds_per_step:.3g} s a step, {cfg.minutes:g} minute(s) are {steps:,} steps"
    )
    most = modern.most_steps(cfg, dataset)
    cfg = replace(cfg, **length_settings(options, cfg.recipe, int(min(steps, most))))
    note += modern.TOO_SHORT_NOTE.format(most) if steps > most else ""
    # A stretch starts with a few steps, so that it can still shrink.
    stretches = min(STRETCHES, (cfg.steps - cfg.warmup_steps) // 3)
    return replace(cfg, pace=even_pace(cfg.warmup_steps + 1, cfg.steps, stretches)), note


def even_pace(first: int, last: int, stretches: int) -> tuple[int, ...]:
    marks = np.linspace(first, last, stretches + 1) if stretches > 0 else ()
    return tuple(int(mark + 0.5) for mark in marks)


def choose_shape(
    options: Options, loaded: ModelConfig | None, vocab_size: int, budget: modern.Budget | None
) -> tuple[ModelConfig, int]:
    """The model, and the length of its training windows, which may be less than its context."""
    if loaded:
        usual = INSTRUCTION_CONTEXT if options.instructions else FINE_TUNING.context_length
        context = options.context_length or min(loaded.context_length, usual)
        longest = max(loaded.context_length, check_context(context, loaded))
        return replace(loaded, context_length=longest), context
    preset = options.preset
    size: modern.Size | Preset = budget.size if budget and not preset else PRESETS[preset or "tiny"]
    n_heads = size.n_heads
    if isinstance(size, modern.Size) and options.emb_dim:
        n_heads = modern.heads_for(options.emb_dim)
    model = ModelConfig(
        vocab_size=vocab_size,
        context_length=options.context_length or size.context_length,
        emb_dim=options.emb_dim or size.emb_dim,
        n_heads=options.n_heads or n_heads,
        n_layers=options.n_layers or size.n_layers,
        tie_head=first_given(options.tie_head, bool(budget)),
        arch=options.arch or ("qwen3" if budget else "gpt2"),
    )
    if fault := shape_problem(model.emb_dim, model.n_heads, model.arch):
        raise UserError(fault)
    return model, model.context_length


def check_context(context_length: int, model: ModelConfig) -> int:
    """GPT-2 has a row of weights for each position. RoPE has no such limit."""
    if context_length > model.context_length and model.arch == "gpt2":
        raise UserError(
            f"--context-length {context_length} is more than the {model.context_length} positions "
            f"that this model has. Use {model.context_length} or fewer."
        )
    return context_length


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


def default_lr(recipe: str, preset: str | None, optimizer: str | None, width: int | None) -> float:
    """`width` is None for a model that is being fine-tuned."""
    if recipe == "modern" and width:
        return float(f"{0.01 * math.sqrt(128 / width):.2g}")
    base = PRESETS[preset] if preset else FINE_TUNING
    return RECIPES[recipe].lr or (base.muon_lr if optimizer == "muon" else None) or base.lr


def given_batch(options: Options, context_length: int | None, ranks: int) -> int | None:
    """The sequences that --batch-size or --batch-tokens asks for, if either does."""
    batch_size = options.batch_size
    if options.batch_tokens and context_length:
        unit = context_length * ranks
        if options.batch_tokens % unit:
            raise UserError(
                f"--batch-tokens {options.batch_tokens} is not a whole number of sequences of "
                f"{context_length} tokens for each of {ranks} rank(s). The nearest that is: "
                f"--batch-tokens {max(round(options.batch_tokens / unit), 1) * unit}."
            )
        batch_size = options.batch_tokens // context_length
    if batch_size:
        check_batch(batch_size, options.micro_batch_size, ranks)
    return batch_size


def default_batch(
    options: Options, base: int, context_length: int, most: float, machine: Machine
) -> int:
    """`base` is what one CPU takes. On a GPU the batch grows until it keeps the GPU busy, but not
    past `most` sequences. Each rank gets a power of two, so that its passes can be halved."""
    share = 2 ** math.ceil(math.log2(max(base / machine.ranks, 1)))
    while (
        machine.precision.hardware.is_gpu
        and share * context_length < BUSY_TOKENS
        and 2 * share * machine.ranks <= most
    ):
        share *= 2
    check_batch(share * machine.ranks, options.micro_batch_size, machine.ranks)
    return share * machine.ranks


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


def _list(numbers: list[int]) -> str:
    return " or ".join(", ".join(map(str, numbers[:8])).rsplit(", ", 1))
