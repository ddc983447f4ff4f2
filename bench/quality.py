"""Time to a good model: how soon each recipe reaches the loss that 00 has after 400 steps."""

from argparse import Namespace

from .launch import ORIG, TUNED, median_and_range, progress, titled_table, train

BOOK = "the book's recipe"


def time_to_quality(args: Namespace) -> dict:
    shared = ["--preset", "tiny", "--batch-size", 8, "--device", args.device]
    shared += ["--no-save", "--sample-tokens", 0, *(["--data", *args.data] if args.data else [])]
    shared += ["--eval-tokens", 16_384]  # the same evenly spread windows for every recipe
    book = [*shared, "--steps", args.book_steps]
    ours = [*shared, "--precision", args.precision]
    every = max(args.book_steps // 40, 1)
    rivals = {
        **{f"book, lr {lr:g}": (ORIG, [*book, "--lr", lr], 2 * every) for lr in args.book_lr},
        "01, AdamW": (TUNED, [*ours, "--optimizer", "adamw"], every),
        "01, Muon": (TUNED, [*ours, "--optimizer", "muon"], every),
    }
    arrivals: dict[str, list[dict | None]] = {name: [] for name in (BOOK, *rivals)}
    targets = []
    for seed in range(1, args.seeds + 1):
        progress(f"seed {seed}/{args.seeds}: {BOOK}")
        baseline = train(ORIG, [*book, "--seed", seed, "--eval-every", 0])
        targets.append(baseline["val_loss"])
        arrivals[BOOK].append(_arrival(baseline, targets[-1]))
        for name, (script, flags, interval) in rivals.items():
            progress(f"seed {seed}/{args.seeds}: {name}, to {targets[-1]:.3f}")
            stop = ["--seed", seed, "--eval-every", interval, "--target-loss", targets[-1]]
            arrivals[name].append(_arrival(train(script, [*flags, *stop]), targets[-1]))
    print(_describe(targets, arrivals), flush=True)
    return {"data": args.data, "targets": targets, "arrivals": arrivals}


def _arrival(summary: dict, target: float) -> dict | None:
    """A run stops at the first evaluation that meets the target. Nothing is interpolated."""
    if summary["val_loss"] > target:
        return None
    seconds, precision = summary["train_seconds"], summary["precision"]["name"]
    return {"seconds": seconds, "tokens": summary["tokens"], "precision": precision}


def _describe(targets: list[float], arrivals: dict[str, list]) -> str:
    rows = []
    for name, runs in arrivals.items():
        if None in runs:
            rows.append((name, "", f"not reached on {runs.count(None)} seed(s)", "", ""))
            continue
        seconds = [run["seconds"] for run in runs]
        gains = [book["seconds"] / own for book, own in zip(arrivals[BOOK], seconds, strict=True)]
        tokens = median_and_range([run["tokens"] for run in runs], ",.0f")
        cells = median_and_range(seconds, ".1f"), tokens, median_and_range(gains, ".1f")
        rows.append((name, runs[0]["precision"], *cells))
    header = ("Recipe", "Precision", "Training seconds", "Tokens", "Times sooner")
    title = f"Target validation loss, by seed: {', '.join(f'{loss:.3f}' for loss in targets)}"
    return titled_table(title, header, rows)
