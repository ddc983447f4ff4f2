"""A task's examples scored by evaluate.py's code, and one at a time with transformers."""

from argparse import Namespace
from typing import Any

import torch

from common.commands.inference import open_model
from common.distributed import World
from common.measure.tasks import Example, Task, load_task, score_task
from common.measure.timing import now
from common.precision import Precision

from .launch import table

EXAMPLES = 60  # spread evenly over the file


def compare_scoring(args: Namespace, precision: Precision, device: torch.device) -> dict:
    from transformers import AutoModelForCausalLM

    model, tokenizer = open_model("gpt2", precision, device)
    peer = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(device).eval()
    examples = load_task(args.task, args.data and args.data[0], tokenizer).examples
    task = Task(args.task, examples[:: max(len(examples) // EXAMPLES, 1)][:EXAMPLES])
    rows, ratios = [], []
    for index in range(args.rounds):
        start = now(device)
        ours = score_task(model, task, 1024, precision, World(device))["correct"]
        middle = now(device)
        with torch.no_grad(), precision.autocast():
            theirs = sum(_is_right(peer, example, device) for example in task.examples)
        ratios.append((now(device) - middle) / (middle - start))
        rows.append((index + 1, f"{middle - start:.1f}", f"{ratios[-1]:.2f}x", ours, theirs))
    header = ("Round", "Our seconds", "Times as fast", "Right", "Right, by transformers")
    print(f"\n{args.task}, {len(task.examples)} examples\n\n{table(header, rows)}", flush=True)
    return {"task": args.task, "speed": ratios}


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
