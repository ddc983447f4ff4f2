"""From flags to a run that is ready to start. The quick refusals come before the slow work."""

import importlib.util
from argparse import Namespace
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from ..config import RunConfig
from ..data import TrainingData, count_windows, split_tokens
from ..distributed import World
from ..formats.checkpoint import Checkpoint, load_checkpoint
from ..formats.weights import load_pretrained
from ..measure.flops import flops_per_token
from ..measure.memory import reuse_freed_memory
from ..model import State
from ..precision import Precision
from ..support.errors import UserError
from ..text.token_cache import Corpus, load_corpus
from ..text.tokenizer import Tokenizer, load_tokenizer
from . import settings
from .runfolder import RunFolder
from .speedups import default_speedups, requested_speedups, settle_compile


@dataclass
class Plan:
    args: Namespace
    cfg: RunConfig
    precision: Precision
    world: World
    folder: RunFolder
    tokenizer: Tokenizer
    data: TrainingData
    weights: State | None  # to start from; None for a fresh model
    saved: Checkpoint | None  # of the run that is being resumed
    compile_reason: str


def plan_run(args: Namespace, precision: Precision, world: World) -> Plan:
    if args.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("--tensorboard needs its package: pip install tensorboard")
    switches = requested_speedups(args, precision)
    speedups = replace(default_speedups(precision), **switches)
    if speedups.reuse_memory:
        reuse_freed_memory()

    folder = RunFolder(args.out.expanduser(), world) if args.out else None
    saved = _open_for_resume(folder, args) if folder else None
    if not args.preset and not args.init_from:
        args.preset = settings.default_preset(args, precision, world)
    settings.fill_defaults(args)
    settings.check_batch(args, world)

    with world.fail_together():
        if saved:
            loaded, weights, tokenizer = saved.cfg.model, saved.weights, saved.tokenizer
            _check_same_tokenizer(args, tokenizer)
        elif args.init_from:
            start = load_pretrained(args.init_from, args.n_heads, args.tokenizer)
            loaded, weights, tokenizer = start.cfg, start.weights, start.tokenizer
        else:
            loaded, weights, tokenizer = None, None, load_tokenizer(args.tokenizer or "gpt2")
    model = settings.model_shape(args, loaded, tokenizer.vocab_size)
    settings.fit_micro_batch(args, model, speedups, precision, world)  # refuses what cannot fit

    with world.fail_together():
        corpus = load_corpus(args.data or [], args.encoding, tokenizer)
    train, _ = split_tokens(corpus, args.context_length)
    settings.fill_length(args, count_windows(train, args.context_length))
    if saved:
        _check_can_continue(args, saved, corpus)

    tokens = args.steps * args.batch_size * args.context_length / world.size
    speedups = default_speedups(precision, tokens * flops_per_token(model, args.context_length))
    switches = requested_speedups(args, precision)  # resuming may have added one
    speedups, compile_reason = settle_compile(
        replace(speedups, **switches), args.compile, precision, world
    )
    size, logits_fit = settings.fit_micro_batch(args, model, speedups, precision, world)
    if speedups.compile and precision.hardware.is_gpu and logits_fit and args.chunked_loss is None:
        speedups = replace(speedups, chunked_loss=False)  # the compiler fuses the plain loss

    values: dict = vars(args) | {
        "model": model,
        "speedups": speedups,
        "micro_batch_size": size,
        "tokenizer": tokenizer.name,
        "data": [str(Path(n).resolve()) if Path(n).exists() else n for n in args.data or []],
    }
    cfg = RunConfig(**{field.name: values[field.name] for field in fields(RunConfig)})
    _check_ranks_agree(cfg, corpus, precision, world)
    folder = folder or RunFolder.new(cfg.preset or "fine-tuned", world)
    if not saved:
        folder.claim()
        # Again, now that no other run can step in. One may have saved here in the meantime.
        folder.refuse_to_overwrite(args.resume and not folder.checkpoint.exists())
    data = TrainingData(corpus, cfg, world)
    return Plan(
        args, cfg, precision, world, folder, tokenizer, data, weights, saved, compile_reason
    )


def _open_for_resume(folder: RunFolder, args: Namespace) -> Checkpoint | None:
    folder.refuse_to_overwrite(args.resume)
    if not folder.world.gather(folder.checkpoint.exists())[0]:
        return None
    folder.claim()
    with folder.world.fail_together():
        saved = load_checkpoint(folder.checkpoint)
    settings.inherit(args, saved.cfg)
    return saved


def _check_same_tokenizer(args: Namespace, own: Tokenizer) -> None:
    if args.tokenizer in (None, own.name):
        return
    if load_tokenizer(args.tokenizer).fingerprint != own.fingerprint:
        raise UserError(
            f"Cannot resume {args.out}: --tokenizer was {own.name} and is now {args.tokenizer}. "
            "Leave it out, or choose another --out."
        )


def _check_can_continue(args: Namespace, saved: Checkpoint, corpus: Corpus) -> None:
    if corpus.fingerprint != saved.data_fingerprint:
        before = ", ".join(saved.cfg.data) or "the built-in corpus, which depends on the Python"
        raise UserError(
            f"Cannot resume {args.out}: the data has changed. It was {before} "
            f"({saved.corpus_tokens:,} tokens) and is now {corpus.label} ({len(corpus.tokens):,}). "
            f"Restore that --data, or start a new run with --init-from {args.out}."
        )
    if args.steps < saved.step:
        raise UserError(
            f"{args.out} is already at step {saved.step}, past --steps {args.steps}. "
            "Give more steps to extend it."
        )


def _check_ranks_agree(cfg: RunConfig, corpus: Corpus, precision: Precision, world: World) -> None:
    mine = asdict(cfg) | {"data": corpus.fingerprint, "precision": precision.name}
    for local in ("tokenizer", "init_from", "speedups"):  # paths and CPUs may differ by machine
        del mine[local]
    everyone = world.gather(mine)
    for rank, theirs in enumerate(everyone):
        if different := [name for name in mine if theirs[name] != everyone[0][name]]:
            raise UserError(
                f"Rank {rank} and rank 0 differ in: {', '.join(different)}. Give every machine the "
                "same command and the same --data files, from a shared disk or as exact copies."
            )
