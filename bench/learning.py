"""speed_ladder.py --learning: from the book's recipe to the modern one, in equal time.

It is an experiment whose arms are the rungs. Each has its own best rate, and is judged against the
rung below.
"""

import json
from argparse import Namespace
from statistics import fmean

from common.commands.experiment import Arm, run_experiment
from common.planning.modern import softening
from common.precision import Hardware
from common.support.storage import write_text

from .climbing.rungs import Flags, as_words, find_rung

BOOK: Flags = {"recipe": "book", "preset": "tiny", "lr": 8e-3}  # where the search for a rate starts
RUNGS: dict[str, Flags] = {  # each changes the one before; None takes a flag away
    "the book's recipe": BOOK,
    "a tokenizer for this text": {"vocab_size": 1024},
    "a smaller model": {"n_layers": 2, "emb_dim": 64, "n_heads": 2},
    "no dropout": {"dropout": 0},
    "GPT-2's initialisation": {"recipe": "tuned", "schedule": "constant"}
    | {"warmup_steps": 0, "clip": 0},
    "a rate that is warmed up": {"warmup_steps": None},
    "clipping": {"clip": None},
    "Muon": {"optimizer": "muon"},
    "decay to zero": {"schedule": "linear", "final_lr_share": 0},
    "Qwen3's block": {"arch": "qwen3"},
    "a tied head": {"tie_head": True},
}
TOP = "the modern recipe's own size"
# The last rungs help only a run that rereads its text, so they read the start of it 8 times.
NO_TRICKS: Flags = {"share_spelling": False, "average_weights": False}
ON_A_SHORT_TEXT: dict[str, Flags] = {
    "a short text, read 8 times": {"recipe": "modern", "max_tokens": 25_000, "epochs": 8}
    | NO_TRICKS,
    "shared spelling": {"share_spelling": None},
    "averaged weights": {"average_weights": None},
    "softened logits": {"soften": softening(8)},
}


def learning_rungs() -> dict[str, Flags]:
    return _stacked(RUNGS) | {TOP: {"recipe": "modern"} | NO_TRICKS} | _stacked(ON_A_SHORT_TEXT)


def _stacked(changes: dict[str, Flags]) -> dict[str, Flags]:
    rungs: dict[str, Flags] = {}
    flags: Flags = {}
    for name, change in changes.items():
        flags = {key: value for key, value in (flags | change).items() if value is not None}
        rungs[name] = flags
    return rungs


def climb_learning(hardware: Hardware, args: Namespace) -> None:
    shared: dict = {"device": args.device, "precision": args.precision, "no_save": True}
    shared |= {"data": args.data} if args.data else {}
    rungs = list(learning_rungs().items())
    if args.only:
        top = find_rung(args.only, [name for name, _ in rungs])
        rungs = rungs[top - 1 : top + 1]
    chosen = {n: f for n, f in rungs if not any(word.lower() in n.lower() for word in args.skip)}
    results = []
    # The rungs on the short text are scored on other text, so they are an experiment of their own.
    for part, length in (("learning", {"minutes": args.minutes}), ("learning-short-text", {})):
        names = [name for name in chosen if (name in ON_A_SHORT_TEXT) != bool(length)]
        arms = [
            Arm(name, shared | length | chosen[name], args.rates or [], n - 1 if n else None)
            for n, name in enumerate(names)
        ]
        if arms:
            results += run_experiment(arms, range(1, args.seeds + 1), args.out, part)["arms"]
    for rung in results:
        mean = None if None in rung["losses"] else fmean(rung["losses"])
        rung["flags"] = as_words(chosen[rung["name"]] | {"lr": rung["lr"]})
        rung |= {"bits_per_byte": mean, "train_seconds": rung["seconds"]}
    title = f"{args.minutes:g} minute(s) of training on {hardware.name}"
    record = {"title": title, "hardware": vars(hardware), "rungs": results}
    args.out.mkdir(parents=True, exist_ok=True)
    write_text(args.out / "learning.json", json.dumps(record, indent=1))
