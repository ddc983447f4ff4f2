"""Answers a second to chapter 7's test prompts: ours beside transformers' generate, in turns."""

import json
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from common.commands.answering import Answerer
from common.commands.conversation import Conversation
from common.commands.inference import open_model
from common.formats.export import write_model
from common.generate import Sampling, generate_tokens
from common.measure.timing import now
from common.precision import Precision

from ..launch import Timings, progress, run, table
from .records import require, split_records, user_turn

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 48


def compare_answering(args: Namespace, precision: Precision, device: torch.device) -> dict:
    require("transformers")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    chats = [[{"role": "user", "content": user_turn(r)}] for r in split_records(args.data)[1]]
    chat = Conversation(*open_model(MODEL, precision, device), precision)
    peer: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    peer.to(device).eval()

    def ours() -> list[str]:
        return [line["answer"].strip() for line in Answerer(chat, NEW_TOKENS).answers(chats)]

    def theirs(batch_size: int) -> list[str]:
        """Prompts of about the same length go together, which spares it padding."""
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        order, answers = sorted(range(len(ids)), key=lambda n: len(ids[n])), [""] * len(ids)
        for first in range(0, len(order), batch_size):
            numbers = order[first : first + batch_size]
            batch = tokenizer.pad({"input_ids": [ids[n] for n in numbers]}, return_tensors="pt")
            with precision.autocast():
                rows = peer.generate(**batch.to(device), do_sample=False, max_new_tokens=NEW_TOKENS)
            for number, row in zip(numbers, rows[:, batch["input_ids"].shape[1] :], strict=True):
                answers[number] = tokenizer.decode(row, skip_special_tokens=True).strip()
        return answers

    def timed(answer: Callable[[], list]) -> tuple[float, list]:
        start, answers = now(device), answer()
        return len(answers) / (now(device) - start), answers

    sweep = {}
    for size in (
        [args.batch_size] if args.batch_size else [-(-len(chats) // n) for n in (1, 2, 4, 8)]
    ):
        sweep[size] = timed(partial(theirs, size))[0]
        progress(f"transformers at batch {size}: {sweep[size]:.2f} answers a second")
    best = max(sweep, key=sweep.__getitem__)
    sides: dict = {"gptspeed": ours, f"transformers, batch {best}": partial(theirs, best)}
    timings, given = {name: Timings() for name in sides}, {}
    for _ in range(args.rounds or 3):
        for name, answer in sides.items():
            speed, given[name] = timed(answer)
            timings[name].rounds.append([speed])
            progress(f"{name}: {speed:.2f} answers a second")
    same = sum(a == b for a, b in zip(*given.values(), strict=True))
    our_speed, their_speed = (timing.median for timing in timings.values())
    print(f"\n{MODEL} in {precision.name}: {our_speed / their_speed:.2f}x transformers' speed")
    print(f"{same} of the {len(chats)} answers are the same\n")
    rows = [
        (n, "{:.2f} ({:.2f} to {:.2f})".format(t.median, *t.spread)) for n, t in timings.items()
    ]
    print(table(("Decoder", "Answers a second (range of rounds)"), rows), flush=True)

    def one_prompt() -> list[int]:
        return list(generate_tokens(chat.model, [1], NEW_TOKENS, Sampling(), precision))

    alone = {"gptspeed": median(timed(one_prompt)[0] for _ in range(3))}
    if shutil.which("llama-bench") and device.type == "cpu":
        alone["llama.cpp, fp32"] = _llama_cpp_speed(chat)
    rows = [(name, f"{speed:.1f}") for name, speed in alone.items()]
    print(f"\n{table(('One prompt', 'Tokens a second'), rows)}", flush=True)
    result = {"speed": our_speed / their_speed, "same_answers": same, "by_batch_size": sweep}
    return result | {"one_prompt": alone} | {name: t.medians for name, t in timings.items()}


def _llama_cpp_speed(chat: Conversation) -> float:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        write_model(chat.model, chat.template.tokenizer, "gguf", file, MODEL, None, False)
        flags = ["-p", 0, "-n", NEW_TOKENS, "-r", 3, "-t", torch.get_num_threads(), "-ngl", 0]
        [result] = json.loads(run(["llama-bench", "-m", file, *flags, "-o", "json"]))
    return median(result["samples_ts"])
