"""Records a second of 01 beside TRL, PEFT and chapter 7's loop, as they take steps in turn.

Batches differ in length, and each side groups the records in its own way, so single steps do not
compare. Whole epochs of the same records do.
"""

import json
import random
import shutil
import tempfile
from argparse import Namespace
from pathlib import Path
from statistics import harmonic_mean
from string import ascii_lowercase

import torch

from common.precision import Precision
from common.support.errors import UserError

from ..launch import TUNED, progress
from ..paired.turns import Player, outcome, outcome_table, started_peer, started_script
from ..peer import Job
from ..throughput import require_peers, stand_in_tokenizer
from .records import BATCH_SIZE, MODEL, RANK, split_records

STEPS = 20  # in an epoch
Match = tuple[str, str, str]  # the peer, the model and the precision
MATCHES: dict[str, Match] = {
    "LoRA on SmolLM2-135M against tuned TRL, fp32": ("trl", MODEL, "fp32"),
    "LoRA on SmolLM2-135M against tuned TRL, bf16": ("trl", MODEL, "bf16"),
    "all of GPT-2 against the book's loop, fp32": ("book", "gpt2", "fp32"),
}


def compare_finetuning(args: Namespace, best: Precision, device: torch.device) -> list[dict]:
    with tempfile.TemporaryDirectory() as temporary:
        folder, epochs = Path(temporary), args.rounds or 1
        if args.quick:  # with no download
            require_peers("peft")
            layers = 2 if args.preset == ["tiny"] else 30
            name = f"LoRA on {layers} random layers like SmolLM2's against tuned PEFT, {best.name}"
            matches = {name: ("peft", random_model(folder / "model", layers), best.name)}
            records = random_records((STEPS + 1) * BATCH_SIZE)
            train, validation = records[:-BATCH_SIZE], records[-BATCH_SIZE:]
        else:
            matches = _matches_asked_for(args, best.hardware.bf16)
            train, _, validation = split_records(args.data)
        steps = min(args.steps or STEPS, len(train) // BATCH_SIZE)
        (folder / "train.json").write_text(json.dumps(train[: steps * BATCH_SIZE]))
        (folder / "validation.json").write_text(json.dumps(validation))
        results = {}
        for name, match in matches.items():
            progress(name)
            results[name] = {"name": name} | _play(match, folder, steps, epochs, device)
    title = f"{epochs} epoch(s) of {steps} batches of {BATCH_SIZE} records; no oneDNN in fp32"
    print(outcome_table(title, "records", results), flush=True)
    if epochs == 1:
        print("One epoch gives no interval. --rounds 3 takes three, and gives a 95% interval.")
    return list(results.values())


def _matches_asked_for(args: Namespace, has_bf16: bool) -> dict[str, Match]:
    here = [name for name, (*_, precision) in MATCHES.items() if has_bf16 or precision == "fp32"]
    names = [name for name in here if any(w.lower() in name.lower() for w in args.peers or [""])]
    matches = {n: MATCHES[n] for n in names if args.precision in ("auto", MATCHES[n][2])}
    if not matches:
        raise UserError(f"--peers and --precision leave none of these: {'; '.join(here)}.")
    require_peers(*(["trl", "peft"] if any("TRL" in name for name in matches) else []))
    return matches


def _play(match: Match, folder: Path, steps: int, epochs: int, device: torch.device) -> dict:
    (peer, model, precision), records = match, str(folder / "train.json")
    untimed = 0 if device.type == "cpu" else steps  # an epoch in which a GPU meets each shape
    flags = ["--init-from", model, "--device", device, "--precision", precision]
    flags += ["--instructions", records, "--val-data", folder / "validation.json"]
    flags += ["--template", "alpaca", "--dropout", 0] if peer == "book" else ["--lora", RANK]
    flags += ["--no-onednn"] if precision == "fp32" else []
    # One step more, because the last step of a run would also evaluate.
    flags += ["--batch-size", BATCH_SIZE, "--steps", untimed + epochs * steps + 1]
    where = str(device), precision
    job = Job(peer, "eager", {}, BATCH_SIZE, steps, *where, pretrained=model, records=records)
    with started_script(TUNED, flags, BATCH_SIZE) as ours, started_peer(job, BATCH_SIZE) as theirs:
        ours.run(untimed)
        theirs.run(untimed)
        epochs_in_turns(ours, theirs, steps, epochs)
    speeds = ours.timings.medians, theirs.timings.medians
    result = outcome(ours.timings, theirs.timings) | {"records": steps * BATCH_SIZE}
    return result | {"by_epoch": speeds, "records_per_second": [harmonic_mean(s) for s in speeds]}


def epochs_in_turns(ours: Player, theirs: Player, steps: int, epochs: int) -> None:
    """An epoch counts as a round: all its records, over all its seconds."""
    for step in range(epochs * steps):
        for side in (theirs, ours) if step % 2 else (ours, theirs):
            side.timings.rounds.append([side.take_turn()])
    for side in (ours, theirs):
        by_epoch = (side.timings.medians[n * steps : (n + 1) * steps] for n in range(epochs))
        side.timings.rounds = [[harmonic_mean(speeds)] for speeds in by_epoch]


def random_model(folder: Path, n_layers: int) -> str:
    """Has MODEL's shape, and needs no download. Random weights make no step faster."""
    from transformers import LlamaConfig, LlamaForCausalLM

    shape: dict = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    shape |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    shutil.copytree(stand_in_tokenizer(shape["vocab_size"]), folder)
    config = LlamaConfig(**shape, num_hidden_layers=n_layers, bos_token_id=256, eos_token_id=256)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return str(folder)


def random_records(count: int) -> list[dict]:
    """About as long as chapter 7's."""
    rng = random.Random(0)

    def text(tokens: int) -> str:  # The stand-in tokenizer takes about two letters for a token.
        letters = round(2 * tokens * rng.lognormvariate(0, 0.5))
        return "".join(rng.choices(ascii_lowercase, k=letters))

    return [{"instruction": text(14), "input": "", "output": text(10)} for _ in range(count)]
