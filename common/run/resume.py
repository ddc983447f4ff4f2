"""What a resumed run takes from its checkpoint, and what it may not change."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ..config import PRESETS, RunConfig
from ..formats.checkpoint import Checkpoint
from ..formats.recorded import recorded_precision
from ..precision import Hardware, PrecisionError, choose_precision
from ..support.errors import UserError, quoted
from ..text.dataset import Dataset
from ..text.tokenizer import Tokenizer, load_tokenizer
from .options import SHAPE, SPEEDUP_HELP, build_parser, fill, flag, flags_in, under
from .speedups import why_not

# Changing one of these would change which text a step sees, or what the saved tensors mean.
FIXED_ON_RESUME = (
    *("preset", "context_length", "batch_size", "batch_tokens", "seed", "optimizer", "recipe"),
    *("init_from", "pad_vocab", "vocab_size", "shift_windows", "n_heads", *SHAPE),
)
CUT_BY_A_DRY_RUN = ("steps", "epochs", "minutes", "warmup_steps", "eval_every", "eval_tokens")


def as_flags(cfg: RunConfig) -> dict:
    """The settings under their flags' names."""
    shape = {name: getattr(cfg.model, name) for name in ("n_heads", *SHAPE)}
    others = {"dropout": cfg.model.drop_rate, "pad_vocab": cfg.speedups.pad_vocab}
    return asdict(cfg) | shape | others | {"batch_tokens": cfg.tokens_per_step}


def with_recorded_flags(args: Namespace, hardware: Hardware) -> Namespace:
    """A resumed run keeps its precision, and the speed-ups that it was given, where it can."""
    if not args.resume:
        return args
    asked: dict = {}
    with suppress(UserError):
        asked = flags_in(args.out / "config.toml")
    request = args.precision
    if request == "auto" and not getattr(args, "precision_given", False):
        request = _kept_precision(asked.get("precision"), args.out, hardware)
    precision = choose_precision(hardware, request)
    switches = {n: asked.get(n) for n in SPEEDUP_HELP if not why_not(n, precision)}
    return fill(Namespace(**vars(args) | {"precision": request}), switches)


def _kept_precision(asked: str | None, folder: Path, hardware: Hardware) -> str:
    """One that `auto` chose is chosen again on another kind of device, or where it would crawl."""
    name, device_type = recorded_precision(folder)
    with suppress(PrecisionError):
        if asked:
            return choose_precision(hardware, asked).name
        if name and device_type == hardware.device_type:
            return "auto" if choose_precision(hardware, name).emulated else name
    return "auto"


def inherit(args: Namespace, saved: RunConfig) -> Namespace:
    """A flag left out keeps its old value, whatever this device's default is."""
    old = as_flags(saved)
    changed = [name for name in FIXED_ON_RESUME if getattr(args, name) not in (None, old[name])]
    if args.script == "orig" and {"recipe", "optimizer", "pad_vocab"} & set(changed):
        raise UserError(
            f"Cannot resume {args.out} with 00, which knows only the book's recipe. "
            "Resume it with 01_opt_single_gpu.py, or choose another --out."
        )
    if changed:
        changes = (
            f"{flag(n)} was {'not given' if old[n] is None else old[n]} and is now {vars(args)[n]}"
            for n in changed
        )
        raise UserError(
            f"Cannot resume {args.out}: {'; '.join(changes)}. Use the earlier settings, "
            f"or start a new run from these weights with --init-from {quoted(args.out)}."
        )
    for name in ("micro_batch_size", "tokenizer", "batch_tokens", "model", "speedups"):
        del old[name]
    if args.minutes:  # never timed again: the same --minutes must give the same steps
        old["steps"] = saved.minutes and max(round(saved.steps * args.minutes / saved.minutes), 1)
    elif args.epochs or args.steps not in (None, saved.steps):
        old["steps"] = old["minutes"] = None
    return fill(args, old)


def start_again(args: Namespace, old: dict) -> Namespace:
    """For a run that never saved, or only made a dry run: start again, with its settings."""
    given = {k: v for k, v in vars(args).items() if v is not None}
    if args.preset == old.get("preset"):
        given.pop("preset", None)
    about_speed = ("precision", *SPEEDUP_HELP)  # with_recorded_flags has taken those that can act
    return fill(args, {k: v for k, v in under(given, old).items() if k not in about_speed})


def repeating_flags(cfg: RunConfig, given: Namespace) -> dict:
    """The flags that repeat a run. What suits only this machine is there if it was `given`."""
    values = as_flags(cfg)
    if cfg.init_from:
        values |= dict.fromkeys(SHAPE) | {"n_heads": given.n_heads, "tokenizer": given.tokenizer}
    elif cfg.preset:
        size = vars(PRESETS[cfg.preset])
        values |= {n: None for n in ("n_layers", "emb_dim", "n_heads") if values[n] == size[n]}
    values |= {"minutes": None, "batch_tokens": None, "dry_run": cfg.dry_run or None}
    values |= {name: getattr(given, name) for name in CUT_BY_A_DRY_RUN if cfg.dry_run}
    values |= {"tokenizer": None} if cfg.vocab_size else {}
    values |= {name: getattr(given, name) for name in ("micro_batch_size", *asdict(cfg.speedups))}
    values["precision"] = None if given.precision == "auto" else given.precision
    known = vars(build_parser("orig" if given.script == "orig" else "train").parse_args([]))
    return {name: values[name] for name in known if name in values}


def check_same_tokenizer(args: Namespace, own: Tokenizer) -> None:
    if args.tokenizer in (None, own.name):
        return
    if load_tokenizer(args.tokenizer).fingerprint != own.fingerprint:
        raise UserError(
            f"Cannot resume {args.out}: --tokenizer was {own.name} and is now {args.tokenizer}. "
            "Leave it out, or choose another --out."
        )


def check_same_data(args: Namespace, saved: Checkpoint, dataset: Dataset) -> None:
    if dataset.fingerprint != saved.data_fingerprint:
        before = ", ".join(saved.cfg.data) or "the built-in corpus, which depends on the Python"
        corpus = dataset.corpus
        raise UserError(
            f"Cannot resume {args.out}: the data has changed. It was {before} "
            f"({saved.corpus_tokens:,} tokens) and is now {corpus.label} ({len(corpus.tokens):,}), "
            "or its validation part differs. Restore that --data, or start a new run with "
            f"--init-from {quoted(args.out)}."
        )


def check_not_past(args: Namespace, steps: int, saved: Checkpoint) -> None:
    if steps < saved.step:
        raise UserError(
            f"{args.out} is already at step {saved.step}, past --steps {steps}. "
            "Give more steps to extend it."
        )
