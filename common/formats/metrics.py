"""Read what a run folder records. docs/checkpoints.md describes the files."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..support.errors import UserError

METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
DIVERGENCE = "diverged.txt"  # why the run ended, if it did so by diverging
FORMAT_VERSION = 2  # of both files; each summary and each evaluation line carries it
NUMBERS = ("tokens", "train_loss", "val_loss", "train_seconds")
MOST_POINTS = 4000  # of a training curve: a chart has fewer pixels than that


def read_metrics(folder: Path) -> list[dict]:
    return list(iter_metrics(folder))


def iter_metrics(folder: Path) -> Iterator[dict]:
    with suppress(FileNotFoundError), (folder / METRICS).open("rb") as file:
        for text in file:
            with suppress(ValueError, TypeError, KeyError):  # a killed run may leave half a line
                line = json.loads(text)
                is_sound = type(line["step"]) is int
                if is_sound and all(isinstance(line.get(n, 0), int | float) for n in NUMBERS):
                    yield line


def placed_lines(folder: Path, x: str) -> list[dict]:
    """The log, with each line's place under "x". A long run's steps are thinned out evenly."""
    steps = max((line["step"] for line in iter_metrics(folder)), default=None)
    if steps is None:
        raise UserError(f"{folder} has no {METRICS} with steps in it. Give a run folder.")
    lines, tokens, stride = [], 0, steps // MOST_POINTS + 1
    for line in iter_metrics(folder):
        tokens = line.get("tokens", tokens)
        place = line.get("train_seconds") if x == "seconds" else tokens  # only evaluations have it
        if place is not None and ("val_loss" in line or line["step"] % stride == 0):
            lines.append(line | {"x": place})
    return lines


def read_summary(folder: Path) -> dict:
    return json.loads((folder / SUMMARY).read_bytes())
