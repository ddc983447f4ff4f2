"""The ladder's second flight: from the book's recipe to the modern one, in equal time."""

import json
from argparse import Namespace

from common.display.plot import new_axes, save_chart
from common.precision import Hardware
from common.support.storage import write_text

from .ladder import Flags, as_words, find_rung
from .launch import TUNED, progress, table, train

BOOK: Flags = {"recipe": "book", "preset": "tiny"}
RUNGS: dict[str, Flags] = {  # each changes the one before; None takes a flag away
    "the book's recipe": BOOK,
    "no dropout": {"dropout": 0},
    "a tokenizer for this text": {"vocab_size": 2048},
    "GPT-2's initialisation": {"recipe": "tuned", "lr": 5e-4, "schedule": "constant"}
    | {"warmup_steps": 0, "clip": 0},
    "a higher rate, warmed up": {"lr": 3e-3, "warmup_steps": None},
    "clipping": {"clip": None},
    "decay to zero": {"schedule": "linear", "final_lr_share": 0},
    "Muon": {"optimizer": "muon", "lr": 0.01},
    "Qwen3's block": {"arch": "qwen3"},
    "a tied head": {"tie_head": True},
}
TOP = "the modern recipe's own size"


def learning_rungs() -> dict[str, Flags]:
    rungs: dict[str, Flags] = {}
    flags: Flags = {}
    for name, change in RUNGS.items():
        flags = {key: value for key, value in (flags | change).items() if value is not None}
        rungs[name] = flags
    return rungs | {TOP: {"recipe": "modern"}}


def climb_learning(hardware: Hardware, args: Namespace) -> None:
    shared = ["--minutes", args.minutes, "--device", args.device, "--precision", args.precision]
    shared += ["--no-save", "--sample-tokens", 0, "--eval-every", 0]
    shared += ["--data", *args.data] if args.data else []
    args.out.mkdir(parents=True, exist_ok=True)
    results = []
    rungs = list(learning_rungs().items())
    if args.only:
        top = find_rung(args.only, [name for name, _ in rungs])
        rungs = rungs[top - 1 : top + 1]
    for name, flags in rungs:
        if not any(word.lower() in name.lower() for word in args.skip):
            progress(name)
            summary = train(TUNED, [*shared, *as_words(flags)])
            kept = ("bits_per_byte", "steps", "train_seconds")
            results.append({"name": name, "flags": as_words(flags)} | {k: summary[k] for k in kept})
    title = f"{args.minutes:g} minute(s) of training on {hardware.name}"
    record = {"title": title, "hardware": vars(hardware), "rungs": results}
    write_text(args.out / "learning.json", json.dumps(record, indent=1))

    axes = new_axes(8, 1.2 + 0.34 * len(results))
    bars = axes.barh([r["name"] for r in results], [r["bits_per_byte"] for r in results])
    axes.bar_label(bars, fmt=" %.2f", fontsize=8)
    axes.invert_yaxis()
    axes.set_xlabel("Validation bits a byte: less is better")
    axes.set_title(title, parse_math=False)
    save_chart(axes, args.out / "learning.png")
    rows = [
        (r["name"], f"{r['bits_per_byte']:.3f}", f"{r['steps']:,}", f"{r['train_seconds']:.0f}")
        for r in results
    ]
    print(f"\n{title}\n\n{table(('Rung', 'Bits a byte', 'Steps', 'Seconds'), rows)}")
    print(f"\nWritten: {args.out}: learning.json, learning.png")
