"""What a resumed run takes from its folder, and what it may not change."""

from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path

from ..config import PRESETS, RunConfig, Speedups
from ..flags.options import Options, flag
from ..flags.parser import RIVALS, SHAPE, Flags, build_parser, flags_in, under, without_edit
from ..formats.checkpoint import Checkpoint, recorded_precision
from ..formats.metrics import iter_metrics
from ..formats.runfolder import RunFolder
from ..precision import Hardware, PrecisionError, choose_precision
from ..support.errors import UserError, quoted
from ..text.dataset import Dataset
from .speedups import why_not

# Changing one of these would change which text a step sees, or what the saved tensors mean.
FIXED_ON_RESUME = (
    *("preset", "context_length", "batch_size", "batch_tokens", "seed", "optimizer", "recipe"),
    *("init_from", "pad_vocab", "vocab_size", "shift_windows", "n_heads", *SHAPE),
    *("lora", "template", "system", "teach_copying"),
)
CUT_BY_A_DRY_RUN = ("steps", "epochs", "minutes", "warmup_steps", "eval_every", "eval_tokens")
SPEEDUPS = tuple(f.name for f in fields(Speedups))
ABOUT_EXECUTION = ("precision", "micro_batch_size", *SPEEDUPS)


def with_recorded_flags(options: Options, hardware: Hardware) -> Options:
    """A resumed run keeps its precision, and the speed-ups that it was given, where it can."""
    if not options.resume or not options.out:
        return options
    asked = recorded_flags(options.out)
    request = options.precision or _kept_precision(asked.get("precision"), options.out, hardware)
    precision = choose_precision(hardware, request)
    switches = {name: asked.get(name) for name in SPEEDUPS if not why_not(name, precision)}
    if options.loop.distributed or not options.loop.optimised:
        switches.pop("cuda_graphs", None)
    return _filled(options, switches | {"precision": request})


def recorded_flags(folder: Path) -> Flags:
    with suppress(UserError):
        return flags_in(folder / "config.toml")
    return {}


def _kept_precision(asked: str | None, folder: Path, hardware: Hardware) -> str | None:
    """One that `auto` chose is chosen again on another kind of device, or where it would crawl."""
    name, device_type = recorded_precision(folder)
    with suppress(PrecisionError):
        if asked:
            return choose_precision(hardware, asked).name
        if name and device_type == hardware.device_type:
            best, kept = choose_precision(hardware), choose_precision(hardware, name)
            return None if kept.emulated or kept.name == best.name else name
    return None


def inherit(options: Options, saved: RunConfig, asked: Flags, ranks: int) -> Options:
    """A flag left out keeps its old value, whatever this device's default is.

    The old values are the checkpoint's. For a flag that it does not hold, they are in `asked`.
    """
    old = as_flags(saved)
    changed = [name for name in FIXED_ON_RESUME if not _is_same(getattr(options, name), old[name])]
    if not options.loop.optimised and (
        {"recipe", "optimizer", "pad_vocab"} & set(changed) or old["lora"]
    ):
        raise UserError(
            f"Cannot resume {options.out} with 00, which knows only the book's recipe. "
            "Resume it with 01_opt_single_gpu.py, or choose another --out."
        )
    if changed:
        changes = (
            f"{flag(n)} was {'not given' if old[n] is None else old[n]} and is now "
            f"{getattr(options, n)}"
            for n in changed
        )
        raise UserError(
            f"Cannot resume {options.out}: {'; '.join(changes)}. Use the earlier settings, "
            f"or start a new run from these weights with --init-from {quoted(options.out)}."
        )
    if options.minutes:  # never timed again: the same --minutes must give the same steps
        longer = saved.minutes and saved.steps * options.minutes / saved.minutes
        old["steps"] = max(round(longer), 1) if longer else None
    elif options.epochs or options.steps not in (None, saved.steps):
        old["steps"] = old["minutes"] = None
    passed_over = {*ABOUT_EXECUTION, "edit", "epochs", "tokenizer", "batch_tokens"} - {"pad_vocab"}
    kept = {name: value for name, value in (asked | old).items() if name not in passed_over}
    if options.data or options.instructions:  # whichever is given now is the one to read
        del kept["data"], kept["instructions"]
    micro = asked.get("micro_batch_size")
    if micro and saved.batch_size % (micro * ranks) == 0:
        kept["micro_batch_size"] = micro
    return _filled(options, kept)


def _is_same(given: object, old: object) -> bool:
    if isinstance(given, str) and isinstance(old, str) and Path(given).exists():
        return Path(given).resolve() == Path(old).resolve()
    return given in (None, old)


def start_again(
    options: Options, folder: RunFolder, dry_run: Checkpoint | None
) -> tuple[Options, str]:
    """For a run that never saved, or only made a dry run: its earlier settings, and a note."""
    cause = f"{folder.path} {'holds only a dry run' if dry_run else 'has no checkpoint'}"
    if folder.world.gather(folder.config.is_file())[0]:
        old, source = flags_in(folder.config), "the settings in its config.toml"
    elif dry_run:
        old, source = repeating_flags(dry_run.cfg, options), "its settings"
    elif next(iter_metrics(folder.path), None):
        old, source = {}, "only the flags given now"
    else:
        return options, f"there is no run to resume in {folder.path}, so one starts from step 0"
    given = {name: value for name, value in vars(options).items() if value is not None}
    if options.preset == old.get("preset"):
        given.pop("preset", None)
    flags = under(given, without_edit(old, options.edit, f"The run in {options.out}"))
    taken_already = ("precision", *SPEEDUPS)  # by with_recorded_flags, if they can act here
    options = _filled(options, {k: v for k, v in flags.items() if k not in taken_already})
    return options, f"{cause}: starting from step 0, with {source}"


def _filled(options: Options, values: Flags) -> Options:
    """A copy in which the flags that were left out have these values."""
    left_out = {name for name, value in vars(options).items() if value is None}
    return replace(options, **{k: v for k, v in values.items() if k in left_out})


def as_flags(cfg: RunConfig) -> Flags:
    """The settings under their flags' names."""
    shape = {name: getattr(cfg.model, name) for name in ("n_heads", *SHAPE)}
    others: Flags = {"dropout": cfg.model.drop_rate, "pad_vocab": cfg.speedups.pad_vocab}
    others |= {"lora": cfg.model.lora_rank or None}
    return asdict(cfg) | shape | others | {"batch_tokens": cfg.tokens_per_step}


def repeating_flags(cfg: RunConfig, given: Options) -> Flags:
    """The flags that repeat a run. What suits only this machine is there if it was `given`."""
    recorded = [f.name for f in fields(Options) if f.metadata.get("recorded")]
    values = {name: getattr(given, name) for name in recorded} | as_flags(cfg)
    values |= {name: getattr(given, name) for name in ABOUT_EXECUTION}
    values |= dict.fromkeys((*RIVALS[0][1:], "batch_tokens")) | {"dry_run": cfg.dry_run or None}
    if cfg.dry_run:
        values |= {name: getattr(given, name) for name in CUT_BY_A_DRY_RUN}
    if cfg.init_from:
        values |= dict.fromkeys(SHAPE) | {"n_heads": given.n_heads, "tokenizer": given.tokenizer}
    elif cfg.preset:
        size = vars(PRESETS[cfg.preset])
        values |= {n: None for n in ("n_layers", "emb_dim", "n_heads") if values[n] == size[n]}
    if cfg.vocab_size:
        values["tokenizer"] = None
    if given.precision == "auto":
        values["precision"] = None
    if edit := given.edit:
        values["edit"] = "edits/FILE.py" if callable(edit) else str(edit.resolve())
    parser = build_parser("train" if given.loop.optimised else "orig")
    return {action.dest: values[action.dest] for action in parser._actions if action.dest in values}


def check_same_data(options: Options, saved: Checkpoint, dataset: Dataset) -> None:
    if dataset.fingerprint != saved.data_fingerprint:
        before = (
            ", ".join(saved.cfg.data + saved.cfg.instructions)
            or "the built-in corpus, which depends on the Python"
        )
        corpus = dataset.corpus
        raise UserError(
            f"Cannot resume {options.out}: the data has changed. It was {before} "
            f"({saved.corpus_tokens:,} tokens) and is now {corpus.label} ({len(corpus.tokens):,}), "
            "or its validation part differs. Restore that --data, or start a new run with "
            f"--init-from {quoted(options.out)}."
        )


def check_not_past(options: Options, steps: int, steps_done: int) -> None:
    if steps < steps_done:
        raise UserError(
            f"{options.out} is already at step {steps_done}, past --steps {steps}. "
            "Give more steps to extend it."
        )
