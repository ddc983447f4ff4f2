"""03 beside 02: the largest rank's peak memory, and the speed. Both together would not fit in
memory, so whole runs alternate."""

from argparse import Namespace

import torch

from common.measure.memory import gigabytes

from .launch import DDP, FSDP, TIMING_ONLY, Timings, progress, table, train


def compare_sharding(args: Namespace, device: torch.device) -> dict:
    ranks = 4 if device.type == "cpu" else torch.accelerator.device_count()
    flags = [*TIMING_ONLY, "--preset", (args.preset or ["124m"])[-1], "--steps", args.steps or 3]
    flags += ["--batch-size", args.batch_size or ranks, "--device", device.type, "--no-compile"]
    timings = {DDP: Timings(), FSDP: Timings()}
    for index in range(rounds := args.rounds or 6):
        for script, timing in timings.items():
            progress(f"round {index + 1}/{rounds}: {script.name} on {ranks} ranks")
            timing.add(train(script, flags, ranks))
    rows = [(s.name, t.speed_text(), gigabytes(t.peak_memory_bytes)) for s, t in timings.items()]
    print(f"\n{table(('Script', 'Tokens/s (range)', 'Largest rank'), rows)}", flush=True)
    return {"ranks": ranks} | {script.stem: timing.as_json() for script, timing in timings.items()}
