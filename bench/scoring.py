"""A task's examples scored by evaluate.py's code, and one at a time with transformers."""

from argparse import Namespace
from typing import Any

import torch

from common.commands.inference import open_model
from common.distributed import World
from common.measure.tasks import Example, Task, load_task, score_task
from common.precision import Precision

from .paired.turns import Call, against_transformers
from .peer import pretrained_peer

EXAMPLES = 60  # spread evenly over the file


def compare_scoring(args: Namespace, precision: Precision, device: torch.device) -> dict:
    model, tokenizer = open_model("gpt2", precision, device)
    peer = pretrained_peer("openai-community/gpt2").to(device)
    examples = load_task(args.task, args.data and args.data[0], tokenizer).examples
    examples = examples[:: max(len(examples) // EXAMPLES, 1)][:EXAMPLES]

    def score_all() -> int:
        task = Task(args.task, examples)
        return score_task(model, task, 1024, precision, World(device))["correct"]

    def score_each() -> int:
        with torch.no_grad(), precision.autocast():
            return sum(_is_right(peer, example, device) for example in examples)

    ours, theirs = Call(len(examples), score_all, device), Call(len(examples), score_each, device)
    result = against_transformers(f"GPT-2 on {args.task}", "examples", ours, theirs, args.rounds)
    print(f"Of {len(examples)}, we get {ours.result} right, and transformers {theirs.result}.")
    return result | {"task": args.task, "speed": result["by_round"]}


def _is_right(peer: Any, example: Example, device: torch.device) -> bool:
    """An example's endings go through together."""
    rows = [torch.tensor(example.context + ending) for ending in example.endings]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
    logits, first = peer(tokens[:, :-1], use_cache=False).logits, len(example.context) - 1
    scores = []
    for row, ending in zip(logits, example.endings, strict=True):
        log_probs = row[first : first + len(ending)].log_softmax(1)
        if len(rows) == 1:
            return log_probs.argmax(1).tolist() == ending
        scores.append(log_probs[range(len(ending)), ending].sum())
    return int(torch.stack(scores).argmax()) == example.label
