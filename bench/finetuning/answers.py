"""How well a model that 01 has tuned with its default settings answers the test records."""

import tempfile
from argparse import Namespace
from pathlib import Path
from statistics import median
from typing import Any

from common.formats.metrics import read_summary

from ..launch import TUNED, command, progress, run, table
from .records import MODEL, WITH_LORA, record_flags, split_records

NEW_TOKENS = 128


def judge_answers(args: Namespace) -> dict:
    import gptspeed

    train, test, validation = split_records(args.data)
    runs = []
    for seed in range(1, args.seeds + 1):
        with tempfile.TemporaryDirectory() as folder:
            progress(f"seed {seed}/{args.seeds}: training on {len(train)} records")
            out, flags = Path(folder, "run"), record_flags(Path(folder), train, validation)
            flags += ["--device", args.device, "--precision", args.precision, "--seed", seed]
            run([*command(TUNED), *WITH_LORA, *flags, "--out", out])
            progress(f"seed {seed}/{args.seeds}: answering {len(test)} records")
            model: Any = gptspeed.load(out, device=args.device, precision=args.precision)
            result = model.judge(test, NEW_TOKENS)
            summary = read_summary(out)
        result |= {k: summary[k] for k in ("val_loss", "train_seconds")}
        progress("  {exact} exact answers, and a chrF of {chrf:.1f}".format(**result))
        runs.append({"seed": seed, **result})
    formats = {"exact": "g", "chrf": ".1f", "val_loss": ".3f", "train_seconds": ".0f"}
    medians = {key: median(each[key] for each in runs) for key in formats}
    rows = [
        (each["seed"], *(format(each[key], form) for key, form in formats.items()))
        for each in (*runs, medians | {"seed": "median"})
    ]
    print(f"\n{MODEL} with LoRA: greedy answers to {len(test)} test records\n")
    print(
        table(("Seed", "Exact answers", "chrF", "Validation loss", "Training, s"), rows), flush=True
    )
    return {"test_records": len(test), "runs": runs, "median": medians}
