"""Read what a run folder records. docs/checkpoints.md describes the files."""

import json
from contextlib import suppress
from pathlib import Path

METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
FORMAT_VERSION = 1  # of both files; each summary and each evaluation line carries it


def read_metrics(folder: Path) -> list[dict]:
    lines = []
    with suppress(FileNotFoundError), (folder / METRICS).open("rb") as file:
        for text in file:
            with suppress(ValueError):  # a killed run may leave half a line
                lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and "step" in line]


def read_summary(folder: Path) -> dict:
    return json.loads((folder / SUMMARY).read_bytes())
