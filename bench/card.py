"""All that we need from a borrowed card, in under nine minutes and with no network.

Each part is a command of its own, with a time limit. So one that fails or hangs costs only itself.
"""

import json
import os
import re
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from subprocess import TimeoutExpired

import torch

from common.measure.memory import total_bytes
from common.planning.speedups import may_compile
from common.precision import Precision

from .launch import ROOT, command, progress, running
from .throughput import stand_in_tokenizer

SECONDS = {"peers": 120, "lora": 60, "device tests": 160, "ladder": 185}  # and what others left


def measure_card(args: Namespace, best: Precision, device: torch.device, save: Callable) -> dict:
    """`save` is given the results so far, after each part."""
    env = os.environ | {"GPTSPEED_TEST_DEVICE": str(device), "PYTHONUNBUFFERED": "1"}
    results, deadline = {}, time.monotonic()
    for part, allowed in SECONDS.items():
        progress(f"{part} ...")
        start, deadline = time.monotonic(), deadline + allowed
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            words, log = _command(part, args, best, device, Path(folder)), Path(folder, "log")
            with running(words, log, env=env) as process:
                try:
                    outcome = "failed" if process.wait(deadline - start) else "done"
                except TimeoutExpired:
                    outcome = "out of time"
            printed = re.sub(r"Written: .*\n", "", log.read_text("utf-8", "replace")).strip()
            figures = [json.loads(path.read_bytes()) for path in Path(folder).glob("*.json")]
        report = f"\n## {part}: {outcome} after {time.monotonic() - start:.0f} s\n\n{printed}"
        print(report, flush=True)
        results[part] = {"outcome": outcome, "report": report, "figures": figures}
        save(results)
    return results


def _command(part: str, args: Namespace, best: Precision, device: torch.device, out: Path) -> list:
    if part == "device tests":  # On one worker, because several would run out of memory together.
        return [sys.executable, "-m", "pytest", ROOT / "tests" / "test_device.py", "-n0", "-q"]
    flags = ["--device", device, "--precision", args.precision]
    flags += ["--preset", args.preset[0]] if args.preset else []
    if part == "ladder":
        flags += ["--tokenizer", stand_in_tokenizer(), "--skip", "fp8", "--out", out]
        return [*command(ROOT / "scripts" / "speed_ladder.py"), *flags, "--seconds", 1]
    flags += ["--quick", "--out", out / "result.json"]
    quick = [*command(ROOT / "scripts" / "benchmark.py"), *flags]
    if part == "lora":
        return [*quick, "--parts", "finetuning", "--rounds", 3]
    is_roomy = best.hardware.is_gpu and total_bytes(device) > 70e9
    if args.batch_size or is_roomy:
        quick += ["--batch-size", args.batch_size or 32]
    if may_compile(best):
        books = "book, pure bf16" if best.name == "bf16" else "book, model and loss"
        quick += ["--peers", books, "transformers, model and loss"]
    return [*quick, "--seconds", 5]
