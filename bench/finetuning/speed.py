"""Records a second of 01 beside TRL, PEFT and chapter 7's loop, as they take steps in turn.

Batches differ in length, and each side groups the records in its own way, so single steps do not
compare. Whole epochs of the same records do.
"""

import tempfile
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from statistics import harmonic_mean

import torch

from common.measure.memory import gigabytes
from common.measure.ratio import paired_ratio
from common.precision import choose_precision, detect_hardware
from common.support.errors import UserError

from ..launch import ROOT, TUNED, command, progress, table
from ..paired.turns import Player, started, started_script
from ..throughput import require_peers
from .records import BATCH_SIZE, RANK, WITH_LORA, record_flags, require, split_records
from .stand_ins import random_model, random_records

RECORDS = 160


@dataclass(frozen=True)
class Match:
    name: str
    peer: str
    precision: str
    flags: tuple  # for 01
    random_layers: int = 0  # of a model that is made on the spot


ALL_OF_GPT2 = ("--init-from", "gpt2", "--template", "alpaca", "--dropout", 0)
MATCHES = (
    Match("LoRA on SmolLM2-135M against tuned TRL, fp32", "trl", "fp32", WITH_LORA),
    Match("LoRA on SmolLM2-135M against tuned TRL, bf16", "trl", "bf16", WITH_LORA),
    Match("all of GPT-2 against the book's loop, fp32", "book", "fp32", ALL_OF_GPT2),
)


def compare_finetuning(args: Namespace, device: torch.device) -> list[dict]:
    if getattr(args, "quick", False):  # with no download
        require("peft")
        precision = choose_precision(detect_hardware(device), args.precision).name
        n_layers = 2 if args.preset == ["tiny"] else 30
        name = f"LoRA on {n_layers} random layers like SmolLM2's against tuned PEFT, {precision}"
        matches = [Match(name, "peft", precision, ("--lora", RANK), n_layers)]
        train = random_records(RECORDS + BATCH_SIZE)
        train, validation = train[:RECORDS], train[RECORDS:]
    else:
        matches = _matches_asked_for(args, device)
        train, _, validation = split_records(args.data)
    steps = min(args.steps or RECORDS // BATCH_SIZE, len(train) // BATCH_SIZE)  # in an epoch
    records, epochs = train[: steps * BATCH_SIZE], args.rounds or 1
    results = [_play(match, records, validation, epochs, device) for match in matches]

    rows = [
        (
            r["name"],
            "{:.2f} against {:.2f}".format(*r["records_per_second"]),
            f"{r['speed']:.2f}x" + (" ({low:.2f} to {high:.2f})".format(**r) if r["low"] else ""),
            " against ".join(map(gigabytes, r["peak_memory_bytes"])),
            f"{r['memory']:.2f}x",
        )
        for r in results
    ]
    print(f"\n{epochs} epoch(s) of {len(records)} records, batch {BATCH_SIZE}; no oneDNN in fp32\n")
    print(table(("01", "Records/s", "Speed", "Peak memory", "Memory"), rows), flush=True)
    if epochs == 1:
        print("\nOne epoch gives no interval. --rounds 3 takes three, and gives a 95% interval.")
    return results


def _matches_asked_for(args: Namespace, device: torch.device) -> list[Match]:
    native = ("fp32", "bf16") if detect_hardware(device).bf16 else ("fp32",)
    matches = [
        m for m in MATCHES if m.precision in native and args.precision in ("auto", m.precision)
    ]
    matches = [m for m in matches if any(w.lower() in m.name.lower() for w in args.peers or [""])]
    if not matches:
        names = "; ".join(match.name for match in MATCHES if match.precision in native)
        raise UserError(
            f"--peers and --precision leave nothing to compare. Here there are: {names}."
        )
    require_peers()
    if any(match.peer == "trl" for match in matches):
        require("trl", "peft")
    return matches


def _play(
    match: Match, records: list[dict], validation: list[dict], epochs: int, device: torch.device
) -> dict:
    progress(match.name)
    steps = len(records) // BATCH_SIZE
    with tempfile.TemporaryDirectory() as folder:
        flags = [*match.flags, *record_flags(Path(folder), records, validation)]
        flags += ["--device", device, "--precision", match.precision]
        flags += ["--no-onednn"] if match.precision == "fp32" else []
        if match.random_layers:
            flags += ["--init-from", random_model(Path(folder, "model"), match.random_layers)]
        untimed = 0 if device.type == "cpu" else 1  # the epoch in which a GPU meets each shape
        flags += [
            "--steps",
            (untimed + epochs) * steps + 1,
        ]  # a run's last step would also evaluate
        peer = [*command(ROOT / "bench" / "finetuning" / "peer.py"), match.peer]
        peer += [str(Path(folder, "train.json")), str(device), match.precision]
        with (
            started_script(TUNED, flags, BATCH_SIZE) as ours,
            started(peer, BATCH_SIZE, out_flag=True) as theirs,
        ):
            for side in (ours, theirs):
                side.run(untimed * steps)
            speeds = epochs_in_turns(ours, theirs, steps, epochs)
    rates = [harmonic_mean(each) for each in speeds]
    peaks = [side.timings.peak_memory_bytes for side in (ours, theirs)]
    ratio = paired_ratio(*speeds) if epochs > 1 else None
    return {
        "name": match.name,
        "records": len(records),
        "records_per_second": rates,
        "by_epoch": speeds,
        "speed": ratio.gain if ratio else rates[0] / rates[1],
        "low": ratio and ratio.low,
        "high": ratio and ratio.high,
        "peak_memory_bytes": peaks,
        "memory": peaks[0] / peaks[1],
    }


def epochs_in_turns(ours: Player, theirs: Player, steps: int, epochs: int) -> list[list[float]]:
    """Each side's records a second in each epoch: all its records, over all its seconds."""
    for step in range(epochs * steps):
        for side in (theirs, ours) if step % 2 else (ours, theirs):
            side.timings.rounds.append([side.take_turn()])
    return [
        [harmonic_mean(side.timings.medians[n * steps : (n + 1) * steps]) for n in range(epochs)]
        for side in (ours, theirs)
    ]
