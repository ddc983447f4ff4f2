"""From flags to settings, for this machine or a described one. Nothing is written but caches.

The quick refusals come before the slow work.
"""

import math
from argparse import Namespace
from dataclasses import dataclass, fields, replace
from pathlib import Path

from ..config import PRESETS, ModelConfig, RunConfig, Speedups
from ..data import count_windows
from ..distributed import World
from ..formats.checkpoint import Checkpoint
from ..formats.weights import load_pretrained
from ..measure.attention import fuses_attention
from ..measure.flops import flops_per_token
from ..measure.kernel_timing import timed_gains
from ..model import State
from ..support.errors import UserError, is_out_of_memory
from ..text.corpus import find_sources
from ..text.dataset import Dataset, open_dataset, training_bytes
from ..text.learn import learn_tokenizer
from ..text.request import DataRequest
from ..text.tokenizer import Tokenizer, load_tokenizer
from . import modern, resume, settings
from .fit import MemoryModel
from .machine import Machine
from .options import fill
from .speedups import (
    COMPILE_FROM_FLOPS,
    compile_line,
    compile_pays,
    default_speedups,
    may_compile,
    requested_speedups,
    reuses_memory,
    settle_compile,
)
from .trial import seconds_per_step

MOST_LISTED_WINDOWS = 2**23  # a shuffled list of more would take over 67 MB
DEMO = "demo"  # as --data


@dataclass(frozen=True)
class Design:
    cfg: RunConfig
    tokenizer: Tokenizer
    dataset: Dataset
    weights: State | None  # to start from; None for a fresh model
    estimated_bytes: int
    compile_reason: str
    timed: dict  # the gains by which kernels were chosen, and where they were timed
    notes: list[tuple[str, str]]  # rows for the report


def design_run(
    args: Namespace, machine: Machine, world: World, saved: Checkpoint | None = None
) -> Design:
    precision, notes = machine.precision, []
    requested_speedups(args, precision)
    args = resume.inherit(args, saved.cfg) if saved else args
    args = fill(args, {"recipe": "tuned", "reader": 3})
    args = settings.with_given_batch(args, machine.ranks)
    if args.data == [DEMO] and not Path(DEMO).exists():
        with world.fail_together(patient=True):
            data, note = (saved.cfg.data, "") if saved else _demo_text()
        args = Namespace(**vars(args) | {"data": data})
        notes.append(("Warning", note))
    request = replace(DataRequest.from_flags(args), reader=args.reader)

    minutes = None if args.steps or args.dry_run else args.minutes
    if minutes and args.script == "fsdp":
        raise UserError("03 cannot honour --minutes, which times a whole model. Give --steps.")
    budget, size = 0.0, None
    if args.recipe == "modern" and not saved:
        with world.fail_together(patient=True):
            text_bytes = training_bytes(request)
        size, budget = modern.size_and_budget(text_bytes, minutes, machine, world)
        args = modern.with_size(args, size)
        no_length = not (args.steps or args.epochs or args.dry_run or args.script == "fsdp")
        if no_length and not machine.is_cpu and budget != modern.DEFAULT_GPU_FLOPS:
            args = fill(args, {"minutes": modern.DEFAULT_GPU_MINUTES})
        if size == modern.SIZES[-1] and args.emb_dim == size.emb_dim:
            notes.append(("Note", modern.LARGEST_NOTE))
    elif machine.is_cpu and not saved and not args.init_from:
        args = fill(args, {"preset": "tiny"})

    with world.fail_together(patient=True):
        loaded, weights, tokenizer = _starting_point(args, request, saved)
    if args.preset and not loaded:
        _refuse_hopeless_size(args, tokenizer, machine)
    shortest = args.context_length or _default_context(args, loaded)
    with world.fail_together(patient=True):
        dataset = open_dataset(request, tokenizer, shortest, split_by_bytes=bool(args.vocab_size))
    if saved:
        resume.check_same_data(args, saved, dataset)

    args = _with_problem(args, loaded, tokenizer, len(dataset.train), size, budget, machine, world)
    model = settings.model_config(args, loaded, tokenizer.vocab_size)
    timed = _timed_kernels(args, machine, world, saved)
    compiles, estimate = _should_compile(args, model, len(dataset.train), machine, world, saved)
    speedups = _acting_speedups(args, model, machine, compiles, timed.get("gains", {}))
    speedups = replace(speedups, fused_attention=all(world.gather(speedups.fused_attention)))
    compile_reason = compile_line(speedups.compile, args.compile)
    if machine.device is not None:
        speedups, compile_reason = settle_compile(speedups, args.compile, precision, world)
    compile_reason = estimate if estimate and compiles == speedups.compile else compile_reason
    fit = MemoryModel(args, model, machine).fit(speedups)
    notes.append(("Warning", fit.warning))

    windows = count_windows(dataset.train, args.context_length)
    args = fill(args, {"computed_order": windows > MOST_LISTED_WINDOWS})
    chosen: dict = {
        "model": model,
        "speedups": fit.speedups,
        "micro_batch_size": fit.micro_batch_size,
    }
    chosen |= {"tokenizer": tokenizer.name, "precision": precision.name}
    chosen |= {"device_type": precision.hardware.device_type}
    if not args.steps:
        trial = _as_config(fill(args, {"steps": 1}), chosen)
        may_halve = not args.micro_batch_size and world.size == 1
        steps, note, micro = _steps_in_minutes(trial, dataset, machine, world, may_halve)
        chosen["micro_batch_size"] = micro
        if args.recipe == "modern" and steps > modern.most_steps(args, windows):
            steps = modern.most_steps(args, windows)
            note += (
                f". But past {modern.MOST_EPOCHS} epochs the model could learn this text by "
                f"heart, so it stops at {steps:,}: more text would fill the time"
            )
        args = fill(args, {"steps": steps})
        notes.append(("Length", note))
    cfg = _as_config(args, chosen)
    if saved:
        resume.check_not_past(args, cfg.steps, saved)
    notes += _doubts(cfg)
    return Design(
        cfg, tokenizer, dataset, weights, fit.estimated_bytes, compile_reason, timed, notes
    )


def _demo_text() -> tuple[list[str], str]:
    """What --data demo stands for, and a note if that is not the usual text."""
    try:
        find_sources(["tinyshakespeare"])
    except UserError as error:
        return [], (
            f"{str(error).partition('. ')[0]}. So --data demo trains on the text that comes with "
            "Python, its language reference, in place of Shakespeare"
        )
    return ["tinyshakespeare"], ""


def _starting_point(
    args: Namespace, request: DataRequest, saved: Checkpoint | None
) -> tuple[ModelConfig | None, State | None, Tokenizer]:
    if saved:
        resume.check_same_tokenizer(args, saved.tokenizer)
        return saved.cfg.model, saved.weights, saved.tokenizer
    if args.init_from:
        start = load_pretrained(args.init_from, args.n_heads, args.tokenizer)
        return start.cfg, start.weights, start.tokenizer
    if args.vocab_size:
        return None, None, learn_tokenizer(request, args.vocab_size)
    return None, None, load_tokenizer(args.tokenizer or "gpt2")


def _default_context(args: Namespace, loaded: ModelConfig | None) -> int:
    """If the preset is still open, a text too short for a longer context will get `tiny`."""
    if loaded:
        return settings.with_shape(args, loaded).context_length
    return PRESETS[args.preset or "tiny"].context_length


def _refuse_hopeless_size(args: Namespace, tokenizer: Tokenizer, machine: Machine) -> None:
    args = settings.with_given_batch(settings.with_shape(args, None), machine.ranks)
    model = settings.model_config(args, None, tokenizer.vocab_size)
    MemoryModel(args, model, machine).fit(_acting_speedups(args, model, machine, False, {}))


def _with_problem(
    args: Namespace,
    loaded: ModelConfig | None,
    tokenizer: Tokenizer,
    train_tokens: int,
    size: modern.Size | None,
    budget: float,
    machine: Machine,
    world: World,
) -> Namespace:
    """Everything that decides what is learnt: shape, batch, length and recipe."""
    if not loaded and not size and not args.preset:
        args = fill(args, {"preset": settings.default_preset(train_tokens, machine, world)})
    args = settings.with_given_batch(settings.with_shape(args, loaded), machine.ranks)
    if size:
        model = settings.model_config(args, loaded, tokenizer.vocab_size)
        base = PRESETS[args.preset].batch_size if args.preset else size.batch_size
        args = modern.with_length(args, model, base, train_tokens, budget, machine)
    return settings.with_recipe(settings.with_batch_and_length(args, train_tokens, machine))


def _should_compile(
    args: Namespace,
    model: ModelConfig,
    train_tokens: int,
    machine: Machine,
    world: World,
    saved: Checkpoint | None,
) -> tuple[bool, str]:
    """The default, and the estimate that it rests on, if there is one."""
    if args.compile is not None or not all(world.gather(may_compile(machine.precision))):
        return False, ""
    rate = machine.flops_per_second(replace(model, context_length=args.context_length), world)
    if not rate:
        return False, "off: this device's speed is not known (--compile forces it)"
    per_token = flops_per_token(model, args.context_length) / rate  # in seconds
    if args.steps:
        steps = args.steps - (saved.step if saved else 0)
        seconds = steps * args.batch_size * args.context_length * per_token
    else:
        most_tokens = modern.MOST_EPOCHS * train_tokens if args.recipe == "modern" else math.inf
        seconds = min(60 * args.minutes, most_tokens * per_token)
    return compile_pays(seconds, 1 if args.script == "fsdp" else model.n_layers)


def _timed_kernels(
    args: Namespace, machine: Machine, world: World, saved: Checkpoint | None
) -> dict:
    precision = machine.precision
    where = f"{precision.hardware.name}, {precision.name}"
    if args.script == "orig" or machine.device is None:
        return {}
    if saved and world.gather(saved.timed.get("where") == where)[0]:
        return saved.timed  # another kernel would round differently
    return {
        "where": where,
        "gains": world.gather(timed_gains(precision) if world.is_main else {})[0],
    }


def _acting_speedups(
    args: Namespace, model: ModelConfig, machine: Machine, compiles: bool, gains: dict
) -> Speedups:
    """The defaults and the flags, less those that would have nothing to act on in this run."""
    precision = machine.precision
    on = default_speedups(precision, COMPILE_FROM_FLOPS * compiles, gains)
    on = replace(on, **requested_speedups(args, precision))
    head_dim, dropout = model.emb_dim // model.n_heads, model.drop_rate * (model.arch == "gpt2")
    fused = on.fused_attention and fuses_attention(precision, machine.device, head_dim, dropout)
    recomputed_anyway = on.compile or on.activation_checkpointing
    return replace(
        on,
        fused_attention=fused,
        reuse_memory=reuses_memory(args, precision),
        # Recomputing a layer reads the random generator's state, which a recording cannot do.
        cuda_graphs=on.cuda_graphs
        and args.script == "train"
        and not (on.activation_checkpointing or on.recompute_gelu),
        fast_dropout=on.fast_dropout and model.drop_rate > 0,
        recompute_gelu=on.recompute_gelu and model.arch == "gpt2" and not recomputed_anyway,
    )


def _steps_in_minutes(
    cfg: RunConfig, dataset: Dataset, machine: Machine, world: World, may_halve: bool
) -> tuple[int, str, int]:
    """The steps, a note, and the micro-batch that was found to fit."""
    assert cfg.minutes
    budget, note = 60 * cfg.minutes, "a step would take about"
    can_time, seconds = machine.device is not None and machine.ranks == world.size, 0.0
    if not can_time:
        flops = cfg.tokens_per_step * flops_per_token(cfg.model, cfg.context_length)
        seconds = budget * flops / machine.flops_in(cfg.minutes, cfg.model, world)
    for size in reversed(settings.divisors(cfg.micro_batch_size)) if can_time else ():
        halved = f"{cfg.micro_batch_size} sequences a pass ran out of memory; at {size}, "
        note = halved * (size < cfg.micro_batch_size) + "a step took"
        try:
            trial, trial_seconds = replace(cfg, micro_batch_size=size), min(max(budget / 15, 2), 15)
            seconds = seconds_per_step(trial, dataset, machine.precision, world, trial_seconds)
        except RuntimeError as error:
            if not (may_halve and size > 1 and is_out_of_memory(error)):
                raise
        else:
            cfg = trial
            break
    steps = max(round(budget / seconds), 1)
    note += f" {seconds:.3g} s, so {budget / 60:g} minute(s) are {steps:,} steps"
    return steps, note, cfg.micro_batch_size


def _as_config(args: Namespace, chosen: dict) -> RunConfig:
    def absolute(name: str) -> str:  # so that the run resumes from any working directory
        return str(Path(name).resolve()) if Path(name).exists() else name

    values = vars(settings.with_intervals(args)) | chosen
    values |= {key: [absolute(name) for name in values[key] or []] for key in ("data", "val_data")}
    values["text_field"] = list(args.text_field or [])
    values["task_data"] = args.task_data and absolute(args.task_data)
    return RunConfig(**{field.name: values[field.name] for field in fields(RunConfig)})


def _doubts(cfg: RunConfig) -> list[tuple[str, str]]:
    doubts = {
        f"--warmup-steps {cfg.warmup_steps} is longer than the run, so the rate never reaches "
        f"{cfg.lr:g}": cfg.warmup_steps > cfg.steps and not cfg.dry_run,
        "--target-loss is checked at evaluations, and --eval-every 0 has only the last, so it "
        "cannot end the run early": cfg.target_loss and not cfg.eval_every and not cfg.dry_run,
    }
    return [("Warning", text) for text, applies in doubts.items() if applies]
