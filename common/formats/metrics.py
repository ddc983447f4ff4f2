"""Read what a run folder records. docs/checkpoints.md describes the files."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
DIVERGENCE = "diverged.txt"  # why the run ended, if it did so by diverging
FORMAT_VERSION = 2  # of both files; each summary and each evaluation line carries it


def read_metrics(folder: Path) -> list[dict]:
    return list(iter_metrics(folder))


def iter_metrics(folder: Path) -> Iterator[dict]:
    with suppress(FileNotFoundError), (folder / METRICS).open("rb") as file:
        for text in file:
            with suppress(ValueError):  # a killed run may leave half a line
                if _is_sound(line := json.loads(text)):
                    yield line


def _is_sound(line: object) -> bool:
    if not isinstance(line, dict) or type(line.get("step")) is not int:
        return False
    numbers = ("tokens", "train_loss", "val_loss", "train_seconds")
    return all(isinstance(line.get(name, 0), int | float) for name in numbers)


def read_summary(folder: Path) -> dict:
    return json.loads((folder / SUMMARY).read_bytes())
