"""How well 01, with LoRA and its defaults, learns chapter 7's answers and chapter 6's labels."""

import csv
import sys
import tempfile
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any

import gptspeed
from common.support.errors import UserError

from ..launch import progress, titled_table
from .records import BATCH_SIZE, MODEL, RANK, split_records

NEW_TOKENS = 128


def judge_answers(args: Namespace) -> dict:
    train, test, validation = split_records(args.data)
    runs = _tune_and_judge(args, train, test, validation, batch_size=BATCH_SIZE)
    columns = {"exact": "Exact answers", "chrf": "chrF", "val_loss": "Validation loss"}
    title = f"greedy answers to {len(test)} test records"
    return {"test_records": len(test)} | _by_seed(title, runs, columns)


def classify_spam(args: Namespace) -> dict:
    files = (Path(*args.data or ["."], f"{name}.csv") for name in ("train", "test", "validation"))
    train, test, validation = map(_messages, files)
    seen = {record["instruction"] for record in train}
    unseen = [n for n, record in enumerate(test) if record["instruction"] not in seen]
    runs = _tune_and_judge(args, train, test, validation)
    for run in runs:
        run["exact_unseen"] = sum(run["answers"][n] == test[n]["output"] for n in unseen)
    columns = {"exact": f"Right, of {len(test)}", "exact_unseen": f"Of the {len(unseen)} unseen"}
    counts = {"messages": len(test), "unseen": len(unseen)}
    return counts | _by_seed("the labels of the test messages", runs, columns)


def _messages(path: Path) -> list[dict]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [(r["Text"], r["Label"].strip()) for r in csv.DictReader(file, restval="")]
    except (OSError, KeyError, UnicodeError):
        raise UserError(
            f"This part needs {path} as chapter 6's notebook writes it, with a Text and a Label. "
            "Give the folder of train.csv, validation.csv and test.csv as --data."
        ) from None
    usable = (row for row in rows if all(map(str.strip, row)))
    return [{"instruction": text, "output": label} for text, label in usable]


def _tune_and_judge(args: Namespace, train: list, test: list, valid: list, **flags: Any) -> list:
    flags |= {"init_from": MODEL, "lora": RANK, "instructions": train, "val_data": valid}
    runs, where = [], {"device": args.device, "precision": args.precision}
    for seed in range(1, args.seeds + 1):
        progress(f"seed {seed}/{args.seeds}")
        with tempfile.TemporaryDirectory() as out, redirect_stdout(sys.stderr):
            summary = gptspeed.train(seed=seed, out=out, **where, **flags).summary
            scores = gptspeed.load(out, **where).judge(test, NEW_TOKENS)
        scores |= {key: summary[key] for key in ("val_loss", "train_seconds")}
        runs.append({"seed": seed} | scores)
    return runs


def _by_seed(title: str, runs: list[dict], columns: dict[str, str]) -> dict:
    columns = columns | {"train_seconds": "Training, s"}
    medians = {key: median(run[key] for run in runs) for key in columns}
    rows = [
        (run.get("seed", "median"), *(f"{run[key]:.4g}" for key in columns))
        for run in (*runs, medians)
    ]
    print(titled_table(f"{MODEL} with LoRA: {title}", ("Seed", *columns.values()), rows))
    return {"runs": runs, "median": medians}
