"""All that we need from a borrowed card, in under nine minutes and with no network.

Each part is a command of its own, with a time limit. So one that fails or hangs costs only itself.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import torch

from common.display.report import versions
from common.measure.memory import total_bytes
from common.planning.speedups import may_compile
from common.precision import Precision
from common.support.storage import write_text

from .launch import ROOT, command, kill_with_children, progress
from .throughput import stand_in_tokenizer

SECONDS = {"peers": 120, "lora": 60, "device tests": 160, "ladder": 185}  # and what others left


def measure_card(args: Namespace, precision: Precision, device: torch.device, out: Path) -> dict:
    about = {"versions": versions(), "hardware": vars(precision.hardware)}
    title = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    results, text, deadline = {}, f"# {precision.hardware.name}; {title}\n", time.monotonic()
    for part, seconds in SECONDS.items():
        progress(f"{part} ...")
        deadline += seconds
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            words = _command(part, args, precision, device, Path(folder))
            result = results[part] = _run(words, deadline - time.monotonic(), device, Path(folder))
        section = f"\n## {part}: {result['outcome']} after {result['seconds']:.0f} s\n\n"
        text += (section := section + result["printed"].strip() + "\n")
        print(section, flush=True)
        write_text(out, json.dumps(about | {"card": results}, indent=1))
        write_text(out.with_suffix(".md"), text)
    print(f"Written: {out.with_suffix('.md')}, the tables to send us")
    return results


def _command(
    part: str, args: Namespace, precision: Precision, device: torch.device, folder: Path
) -> list:
    if part == "device tests":  # On one worker, because several would run out of memory together.
        return [sys.executable, "-m", "pytest", ROOT / "tests" / "test_device.py", "-n0", "-q"]
    flags = ["--device", device, "--precision", args.precision]
    flags += ["--preset", args.preset[0]] if args.preset else []
    if part == "ladder":
        flags += ["--tokenizer", stand_in_tokenizer(), "--skip", "fp8", "--out", folder]
        return [*command(ROOT / "scripts" / "speed_ladder.py"), *flags, "--seconds", 1]
    flags += ["--quick", "--out", folder / "result.json"]
    if part == "lora":
        flags += ["--parts", "finetuning", "--rounds", 3]
        return [*command(ROOT / "scripts" / "benchmark.py"), *flags]
    is_roomy = precision.hardware.is_gpu and total_bytes(device) > 70e9
    flags += ["--batch-size", size] if (size := args.batch_size or 32 * is_roomy) else []
    if may_compile(precision):
        books = "book, pure bf16" if precision.name == "bf16" else "book, model and loss"
        flags += ["--peers", books, "transformers, model and loss"]
    return [*command(ROOT / "scripts" / "benchmark.py"), *flags, "--seconds", 5]


def _run(words: list, seconds: float, device: torch.device, folder: Path) -> dict:
    env = os.environ | {"GPTSPEED_TEST_DEVICE": str(device), "PYTHONUNBUFFERED": "1"}
    start, out, errors = time.monotonic(), folder / "out", folder / "errors"
    with out.open("wb") as stdout, errors.open("wb") as stderr:
        process = subprocess.Popen([*map(str, words)], stdout=stdout, stderr=stderr, env=env)
    try:
        outcome = "failed" if process.wait(seconds) else "done"
    except subprocess.TimeoutExpired:
        outcome = "out of time"
    finally:
        kill_with_children(process)
    # What a part had measured before it stopped is among its progress lines.
    files = [out] if outcome == "done" else [errors, out]
    lines = [line for file in files for line in file.read_text("utf-8", "replace").splitlines()]
    return {
        "outcome": outcome,
        "seconds": time.monotonic() - start,
        "printed": "\n".join(line for line in lines if not line.startswith("Written: ")),
        "figures": next((json.loads(file.read_bytes()) for file in folder.glob("*.json")), None),
    }
