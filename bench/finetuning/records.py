"""What the fine-tuning benchmarks share: chapter 7's records, and the job that is run on them."""

import json
import random
import shutil
import string
from collections.abc import Sequence
from pathlib import Path

from common.support.errors import UserError
from common.text.download import download

from ..throughput import stand_in_tokenizer

BOOK_RECORDS = (
    "https://raw.githubusercontent.com/rasbt/LLMs-from-scratch/main/"
    "ch07/01_main-chapter-code/instruction-data.json"
)
MODEL, RANK, BATCH_SIZE = "HuggingFaceTB/SmolLM2-135M", 16, 8
SHAPE: dict = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}  # MODEL's
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}


def split_records(data: Sequence[str] | None) -> tuple[list[dict], list[dict], list[dict]]:
    """To train, to test and to validate, as chapter 7 splits them: 935, 110 and 55 of its 1,100."""
    source, *others = data or [BOOK_RECORDS]
    path = download(source) if source.startswith(("http://", "https://")) else Path(source)
    try:
        records = [
            {"instruction": r["instruction"], "input": r.get("input") or "", "output": r["output"]}
            for r in json.loads(path.read_bytes())
        ]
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


def random_model(folder: Path, n_layers: int) -> Path:
    """Stands in for MODEL with no download. Random weights make no step faster."""
    from transformers import LlamaConfig, LlamaForCausalLM

    shutil.copytree(stand_in_tokenizer(SHAPE["vocab_size"]), folder)
    config = LlamaConfig(**SHAPE, num_hidden_layers=n_layers, bos_token_id=256, eos_token_id=256)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def random_records(count: int) -> list[dict]:
    """About as long as chapter 7's."""
    rng = random.Random(0)

    def text(tokens: int) -> str:  # The stand-in tokenizer takes about two letters for a token.
        letters = round(2 * tokens * rng.lognormvariate(0, 0.5))
        return "".join(rng.choices(string.ascii_lowercase, k=letters))

    return [{"instruction": text(14), "input": "", "output": text(10)} for _ in range(count)]
