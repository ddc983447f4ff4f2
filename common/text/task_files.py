"""LAMBADA's and HellaSwag's records, as questions worded the way lm-evaluation-harness does."""

import re
from dataclasses import dataclass
from typing import Any

from ..support.errors import UserError
from .corpus import find_sources
from .readers.arrow_records import arrow_records, is_arrow
from .readers.json_records import json_records
from .readers.textfile import read_blocks

ON_THE_HUB = {
    "lambada": "hf://datasets/EleutherAI/lambada_openai/data/lambada_test.jsonl",
    "hellaswag": "hf://datasets/Rowan/hellaswag/data/validation-*.parquet",
}
FIELDS = {
    "lambada": "a text of several words",
    "hellaswag": "activity_label, ctx (or ctx_a and ctx_b), four endings and a label from 0 to 3",
}


@dataclass(frozen=True)
class Question:
    context: str
    endings: list[str]  # a space comes before each
    label: int


def read_questions(task: str, file: str | None) -> list[Question]:
    questions = []
    for source in find_sources([ON_THE_HUB[task] if file is None else file], "--task-data")[0]:
        path, label = source.fetched().path, source.label
        lines = json_records(read_blocks(path, label, None), label)
        records: Any = arrow_records(path, label) if is_arrow(path, label) else lines
        for number, record in enumerate(records, start=1):
            try:
                questions.append((_lambada if task == "lambada" else _hellaswag)(record))
            except (AttributeError, KeyError, TypeError, ValueError):
                raise UserError(
                    f"Record {number:,} of {label} is not one of {task}'s, which have "
                    f"{FIELDS[task]}. Give that task's file, from a split that has the answers."
                ) from None
    if not questions:
        raise UserError(f"{file} holds no records. Give {task}'s file.")
    return questions


def _lambada(record: dict) -> Question:
    context, word = record["text"].rsplit(" ", 1)
    return Question(context, [word], 0)


def _hellaswag(record: dict) -> Question:
    if "ctx_a" in record:
        context = f"{record['ctx_a']} {record['ctx_b'].capitalize()}"
    else:  # a copy that was cleaned already
        context = record["ctx"]
    endings, label = [_without_tags(text) for text in record["endings"]], int(record["label"])
    if len(endings) != 4 or not 0 <= label < 4:
        raise ValueError
    return Question(_without_tags(f"{record['activity_label']}: {context}"), endings, label)


def _without_tags(text: str) -> str:
    """WikiHow's part has marks such as [title] and [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")
