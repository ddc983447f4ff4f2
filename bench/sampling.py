"""Greedy decoding, ours beside transformers' generate: of one prompt, and of chapter 7's 110."""

import json
import shutil
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

import gptspeed
from common.commands.inference import open_model
from common.generate import Sampling, generate_tokens
from common.measure.timing import timed
from common.precision import Precision
from common.support.errors import UserError

from .finetuning.records import split_records, user_turn
from .launch import progress, run
from .paired.turns import Call, against_transformers
from .peer import pretrained_peer

NEW_TOKENS = 64
CHAT_MODEL, ANSWER_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 48


def compare_sampling(rounds: int | None, precision: Precision, device: torch.device) -> dict:
    model, tokenizer = open_model("gpt2", precision, device)
    peer = pretrained_peer("openai-community/gpt2").to(device)
    prompt = tokenizer.encode("Every effort moves you").tolist()

    def ours() -> list[int]:
        return list(generate_tokens(model, prompt, NEW_TOKENS, Sampling(), precision))

    def theirs() -> list[int]:
        ids = torch.tensor([prompt], device=device)
        greedy = {"max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.end_of_text}
        with precision.autocast():
            rows = peer.generate(ids, attention_mask=torch.ones_like(ids), **greedy)
        return rows[0, len(prompt) :].tolist()

    same = ours() == theirs()  # also the warm-up
    if not same and precision.name == "fp32":
        raise UserError("The two decoders gave different tokens, so their speeds do not compare.")
    sides = Call(NEW_TOKENS, ours, device), Call(NEW_TOKENS, theirs, device)
    result = against_transformers(f"GPT-2, {NEW_TOKENS} greedy tokens", "tokens", *sides, rounds)
    by_name = {"gptspeed": result["ours"], "transformers": result["theirs"]}
    return result | by_name | {"same_tokens": same}


def compare_answering(args: Namespace, precision: Precision, device: torch.device) -> dict:
    from transformers import AutoTokenizer

    prompts = [user_turn(record) for record in split_records(args.data)[1]]
    model = gptspeed.load(CHAT_MODEL, device=str(device), precision=precision.name)
    peer, count = pretrained_peer(CHAT_MODEL).to(device), len(prompts)
    tokenizer: Any = AutoTokenizer.from_pretrained(CHAT_MODEL, padding_side="left")

    @precision.autocast()
    def generate(batch_size: int) -> list[str]:
        """Prompts of about the same length go together, which spares it padding."""
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        order, answers = sorted(range(count), key=lambda n: len(ids[n])), [""] * count
        for first in range(0, count, batch_size):
            numbers = order[first : first + batch_size]
            batch = tokenizer.pad({"input_ids": [ids[n] for n in numbers]}, return_tensors="pt")
            rows = peer.generate(**batch.to(device), do_sample=False, max_new_tokens=ANSWER_TOKENS)
            for number, row in zip(numbers, rows[:, batch["input_ids"].shape[1] :], strict=True):
                answers[number] = tokenizer.decode(row, skip_special_tokens=True)
        return answers

    sweep = {}
    for size in [args.batch_size] if args.batch_size else [-(-count // n) for n in (1, 2, 4, 8)]:
        sweep[size] = Call(count, partial(generate, size), device).take_turn()
        progress(f"transformers at batch {size}: {sweep[size]:.2f} answers a second")
    best = max(sweep, key=sweep.__getitem__)
    ours = Call(count, partial(model.answer, prompts, ANSWER_TOKENS), device)
    theirs = Call(count, partial(generate, best), device)
    title = f"{CHAT_MODEL} in {precision.name}, with transformers at batch {best}"
    result = against_transformers(title, "answers", ours, theirs, args.rounds)
    # An answer that is cut off in the middle of a character ends in U+FFFD only in transformers.
    texts = ([text.strip("\ufffd").strip() for text in side.result] for side in (ours, theirs))
    same = sum(a == b for a, b in zip(*texts, strict=True))
    print(f"{same} of the {count} answers are the same.", flush=True)
    return result | {"same_answers": same, "by_batch_size": sweep, "one_prompt": _alone(model)}


def _alone(model: "gptspeed.Model") -> dict[str, float]:
    """The tokens a second for one prompt, and llama.cpp's if it is installed."""
    write = partial(model.generate, "", ANSWER_TOKENS, temperature=0)
    speeds = {"gptspeed": ANSWER_TOKENS / median(timed(write, model.device) for _ in range(3))}
    if shutil.which("llama-bench") and model.device.type == "cpu":
        with tempfile.TemporaryDirectory() as folder:
            model.export("gguf", file := Path(folder, "model.gguf"))
            flags = ["-p", 0, "-n", ANSWER_TOKENS, "-r", 3, "-t", torch.get_num_threads()]
            [result] = json.loads(run(["llama-bench", "-m", file, *flags, "-ngl", 0, "-o", "json"]))
        speeds["llama.cpp, fp32"] = median(result["samples_ts"])
    for name, speed in speeds.items():
        print(f"One prompt at a time, {name}: {speed:.1f} tokens a second")
    return speeds
