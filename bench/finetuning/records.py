"""What the fine-tuning benchmarks share: chapter 7's records, and the job that is run on them."""

import json
from collections.abc import Sequence
from pathlib import Path

from common.support.errors import UserError
from common.text.download import download

BOOK_RECORDS = (
    "https://raw.githubusercontent.com/rasbt/LLMs-from-scratch/main/"
    "ch07/01_main-chapter-code/instruction-data.json"
)
MODEL, RANK, BATCH_SIZE = "HuggingFaceTB/SmolLM2-135M", 16, 8


def read_records(source: str) -> list[dict]:
    path = download(source) if source.startswith(("http://", "https://")) else Path(source)
    return [
        {"instruction": r["instruction"], "input": r.get("input") or "", "output": r["output"]}
        for r in json.loads(path.read_bytes())
    ]


def split_records(data: Sequence[str] | None) -> tuple[list[dict], list[dict], list[dict]]:
    """To train, to test and to validate, as chapter 7 splits them: 935, 110 and 55 of its 1,100."""
    source, *others = data or [BOOK_RECORDS]
    try:
        records = read_records(source)
    except (ValueError, TypeError, KeyError):
        records = []
    if others or len(records) < 10:
        raise UserError(
            "This part needs one --data file like chapter 7's instruction-data.json: a JSON list "
            "of ten or more records, each with an instruction and an output."
        )
    train, test = len(records) * 85 // 100, len(records) // 10
    return records[:train], records[train : train + test], records[train + test :]


def user_turn(record: dict) -> str:
    return record["instruction"] + (f"\n\n{record['input']}" if record["input"] else "")


def read_pairs(source: str) -> list[dict[str, str]]:
    """The records in 01's short template, for a peer."""
    return [
        {"prompt": f"User: {user_turn(record)}\nAssistant:", "completion": f" {record['output']}"}
        for record in read_records(source)
    ]
