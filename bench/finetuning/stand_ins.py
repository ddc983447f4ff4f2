"""A model of SmolLM2-135M's shape, and records about as long as chapter 7's, with no download.
Both are random, which makes no step faster."""

import random
import shutil
import string
from pathlib import Path

from ..throughput import stand_in_tokenizer

SHAPE: dict = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}


def random_model(folder: Path, n_layers: int) -> Path:
    from transformers import LlamaConfig, LlamaForCausalLM

    shutil.copytree(stand_in_tokenizer(SHAPE["vocab_size"]), folder)
    config = LlamaConfig(**SHAPE, num_hidden_layers=n_layers, bos_token_id=256, eos_token_id=256)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def random_records(count: int) -> list[dict]:
    rng = random.Random(0)

    def text(tokens: int) -> str:  # The stand-in tokenizer takes about two letters for a token.
        letters = round(2 * tokens * rng.lognormvariate(0, 0.5))
        return "".join(rng.choices(string.ascii_lowercase, k=letters))

    return [{"instruction": text(14), "input": "", "output": text(10)} for _ in range(count)]
