"""Records a second of 01 beside TRL, PEFT and chapter 7's loop, as they take steps in turn.

Batches differ in length, and each side groups the records in its own way, so single steps do not
compare. Whole epochs of the same records do.
"""

import json
import tempfile
from argparse import Namespace
from pathlib import Path
from statistics import harmonic_mean

import torch

from common.precision import choose_precision, detect_hardware
from common.support.errors import UserError

from ..launch import ROOT, TUNED, command, progress
from ..paired.outcome import outcome, outcome_table
from ..paired.turns import Player, started, started_script
from ..throughput import require_peers
from .records import BATCH_SIZE, MODEL, RANK, random_model, random_records, split_records

STEPS = 20  # in an epoch
Match = tuple[str, object, str]  # the peer, the model and the precision
MATCHES: dict[str, Match] = {
    "LoRA on SmolLM2-135M against tuned TRL, fp32": ("trl", MODEL, "fp32"),
    "LoRA on SmolLM2-135M against tuned TRL, bf16": ("trl", MODEL, "bf16"),
    "all of GPT-2 against the book's loop, fp32": ("book", "gpt2", "fp32"),
}


def compare_finetuning(args: Namespace, device: torch.device) -> list[dict]:
    with tempfile.TemporaryDirectory() as temporary:
        folder, epochs = Path(temporary), args.rounds or 1
        if args.quick:  # with no download
            require_peers("peft")
            precision = choose_precision(detect_hardware(device), args.precision).name
            layers = 2 if args.preset == ["tiny"] else 30
            name = f"LoRA on {layers} random layers like SmolLM2's against tuned PEFT, {precision}"
            matches: dict = {name: ("peft", random_model(folder / "model", layers), precision)}
            records = random_records((STEPS + 1) * BATCH_SIZE)
            train, validation = records[:-BATCH_SIZE], records[-BATCH_SIZE:]
        else:
            matches = _matches_asked_for(args, device)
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


def _matches_asked_for(args: Namespace, device: torch.device) -> dict[str, Match]:
    has_bf16 = detect_hardware(device).bf16
    here = [name for name, (*_, precision) in MATCHES.items() if has_bf16 or precision == "fp32"]
    names = [name for name in here if any(w.lower() in name.lower() for w in args.peers or [""])]
    matches = {n: MATCHES[n] for n in names if args.precision in ("auto", MATCHES[n][2])}
    if not matches:
        raise UserError(f"--peers and --precision leave none of these: {'; '.join(here)}.")
    require_peers(*(["trl", "peft"] if any("TRL" in name for name in matches) else []))
    return matches


def _play(match: Match, folder: Path, steps: int, epochs: int, device: torch.device) -> dict:
    (peer, model, precision), records = match, folder / "train.json"
    untimed = 0 if device.type == "cpu" else steps  # an epoch in which a GPU meets each shape
    flags = ["--init-from", model, "--device", device, "--precision", precision]
    flags += ["--instructions", records, "--val-data", folder / "validation.json"]
    flags += ["--template", "alpaca", "--dropout", 0] if peer == "book" else ["--lora", RANK]
    flags += ["--no-onednn"] if precision == "fp32" else []
    # One step more, because the last step of a run would also evaluate.
    flags += ["--batch-size", BATCH_SIZE, "--steps", untimed + epochs * steps + 1]
    program = command(ROOT / "bench" / "finetuning" / "peer.py")
    with (
        started_script(TUNED, flags, BATCH_SIZE) as ours,
        started([*program, peer, model, records, device, precision], BATCH_SIZE) as theirs,
    ):
        for side in (ours, theirs):
            side.run(untimed)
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
