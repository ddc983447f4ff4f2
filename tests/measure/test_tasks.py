"""LAMBADA and HellaSwag, against scoring one ending at a time with transformers."""

import json
import math
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from common.text.task_files import read_questions
from helpers import SCRIPTS, SLIGHT, TUNED, call, fork, losses, write_story

pytestmark = pytest.mark.slow
EVALUATE = SCRIPTS / "evaluate.py"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "saw", "two"]


def phrase(chance, most):
    return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


@pytest.fixture
def reference():
    """(log-probability, all tokens likeliest) of an ending. The context is 48 bytes."""
    from transformers import AutoModelForCausalLM

    flags = ["--data", write_story(), "--context-length", 48, "--steps", 40, "--lr", 0.01]
    call(TUNED, *SLIGHT, *flags, "--out", "run").ok()
    call(SCRIPTS / "convert.py", "--model", "run", "--to", "hf", "--out", "hf").ok()
    model = AutoModelForCausalLM.from_pretrained("hf")

    @torch.no_grad()
    def score(context, ending):
        ids = torch.tensor(list(f"{context} {ending}".encode()))[-49:]
        count = len(ending) + 1
        log_probs = model(ids[None, :-1]).logits[0, -count:].log_softmax(1)
        return log_probs[range(count), ids[-count:]].sum().item(), (
            log_probs.argmax(1) == ids[-count:]
        ).all().item()

    return score


def scored(task, file, ranks=1):
    words = EVALUATE, "--model", "run", "--task", task, "--data", file, "--device", "cpu", "--json"
    return json.loads((fork(*words, ranks=ranks) if ranks > 1 else call(*words)).ok().out)


def test_lambada(reference):
    chance = random.Random(0)
    pairs = [(phrase(chance, 20), chance.choice(WORDS)) for _ in range(120)]
    scores = [reference(*pair) for pair in pairs]
    ours = scored("lambada", write_lines("l.jsonl", ({"text": " ".join(pair)} for pair in pairs)))
    assert (ours["examples"], ours["correct"]) == (120, sum(hit for _, hit in scores))
    assert ours["correct"] > 0
    assert ours["perplexity"] == pytest.approx(math.exp(-sum(s for s, _ in scores) / 120), rel=1e-4)
    call(EVALUATE, "--model", "run", "--task", "hellaswag", "--data", "l.jsonl").refused("Record 1")

    flags = ["--task", "lambada", "--task-data", "l.jsonl", "--steps", 2, "--out", "watched"]
    call(TUNED, *SLIGHT[:-6], "--context-length", 48, "--init-from", "run", *flags).ok()
    assert losses("watched", "lambada_perplexity")[0] == pytest.approx(ours["perplexity"], rel=1e-4)
    assert len(losses("watched", "lambada_accuracy")) == 2


def test_hellaswag_in_both_forms_and_on_two_ranks(reference):
    chance, original, cleaned, right = random.Random(0), [], [], [0, 0]
    for number in range(60):
        first, second, label = phrase(chance, 4), phrase(chance, 3), number % 4
        endings = [phrase(chance, 5) + "." * index for index in range(4)]
        context = f"{first}. {second.capitalize()}"
        shared = {"activity_label": "Cats", "label": label}
        cleaned.append(shared | {"ctx": context, "endings": endings})
        tagged = {"ctx_a": f"[header] {first} [title]", "ctx_b": second, "ctx": "unused"}
        original.append(shared | tagged | {"endings": endings, "label": str(label)})
        scores = torch.tensor([reference(f"Cats: {context}", ending)[0] for ending in endings])
        right[0] += scores.argmax().item() == label
        right[1] += (scores / torch.tensor(list(map(len, endings)))).argmax().item() == label
    pq.write_table(pa.Table.from_pylist(original), "original.parquet")
    write_lines("cleaned.jsonl", cleaned)
    assert read_questions("hellaswag", "original.parquet") == read_questions(
        "hellaswag", "cleaned.jsonl"
    )
    for ours in (scored("hellaswag", "original.parquet"), scored("hellaswag", "cleaned.jsonl", 2)):
        assert [ours["examples"], ours["correct"], ours["correct_norm"]] == [60, *right]
