"""Chapter 6's job: tell spam from ham, with 01's defaults and no new head."""

import csv
import json
import tempfile
from argparse import Namespace
from pathlib import Path
from statistics import median

from common.formats.metrics import read_summary
from common.support.errors import UserError

from ..launch import ROOT, TUNED, command, progress, run, table
from .records import MODEL, WITH_LORA


def classify_spam(args: Namespace) -> dict:
    files = [Path(*args.data or ["."], f"{name}.csv") for name in ("train", "validation", "test")]
    if not all(file.is_file() for file in files):
        raise UserError(
            "This part needs the train.csv, validation.csv and test.csv that chapter 6's notebook "
            "writes. Give their folder as --data."
        )
    train, validation, test = files
    seen = {row["Text"] for row in csv.DictReader(train.read_text("utf-8").splitlines())}
    runs = []
    for seed in range(1, args.seeds + 1):
        with tempfile.TemporaryDirectory() as folder:
            progress(f"seed {seed}/{args.seeds}: training")
            out, answers = Path(folder, "run"), Path(folder, "answers.jsonl")
            flags: list = ["--prompt-field", "Text", "--answer-field", "Label"]
            flags += ["--device", args.device, "--precision", args.precision]
            data = ["--instructions", train, "--val-data", validation]
            run([*command(TUNED), *WITH_LORA, *data, *flags, "--seed", seed, "--out", out])
            scoring = ["--model", out, "--instructions", test, "--answers", answers]
            run([*command(ROOT / "scripts" / "evaluate.py"), *scoring, *flags])
            lines = [json.loads(line) for line in answers.read_bytes().splitlines()]
            seconds = read_summary(out)["train_seconds"]
        unseen = [line for line in lines if line["prompt"] not in seen]
        right = [sum(x["answer"] == x["expected"] for x in some) for some in (lines, unseen)]
        runs.append({"seed": seed, "right": right[0], "right_unseen": right[1], "seconds": seconds})
    medians = {key: median(each[key] for each in runs) for key in runs[0]} | {"seed": "median"}
    header = ("Seed", f"Right, of {len(lines)}", f"Of the {len(unseen)} not trained on", "Seconds")
    rows = [
        (each["seed"], each["right"], each["right_unseen"], round(each["seconds"]))
        for each in (*runs, medians)
    ]
    print(f"\n{MODEL} with LoRA: the labels of the test messages\n\n{table(header, rows)}")
    return {"messages": len(lines), "unseen": len(unseen), "runs": runs, "median": medians}
