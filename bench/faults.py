"""Kill a run again and again, resume it each time, and compare the end with an unbroken run."""

import random
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from common.formats.checkpoint import FILE_NAME, load_checkpoint
from common.formats.metrics import read_metrics
from common.support.errors import UserError

from .launch import DDP, TUNED, command, progress, run, table

STEPS_PER_KILL = 8  # a life lasts up to five steps, so the run cannot end before its last kill
FLAGS = (
    *("--device", "cpu", "--preset", "tiny", "--tokenizer", "bytes", "--dropout", "0.1"),
    *("--context-length", "32", "--batch-size", "4", "--sample-tokens", "0"),
    *("--save-every", "2", "--eval-every", "3", "--eval-tokens", "128", "--resume"),
)


def fault_runs(kills: int) -> list[dict]:
    results = [fault_run(kills - kills // 2, ranks=1), fault_run(kills // 2, ranks=2)]
    header = [name.replace("_", " ").capitalize() for name in results[0]]
    print(f"\n{table(header, [list(result.values()) for result in results])}", flush=True)
    return results


def fault_run(kills: int, ranks: int, seed: int = 0) -> dict:
    words = [*command(DDP if ranks > 1 else TUNED, ranks), *FLAGS]
    words += ["--steps", str(STEPS_PER_KILL * (kills + 1))]
    chance = random.Random(seed)
    landed = in_save = 0
    with tempfile.TemporaryDirectory() as temporary:
        unbroken, broken = Path(temporary, "unbroken"), Path(temporary, "broken")
        run([*words, "--out", unbroken])
        for kill in range(kills):
            progress(f"{ranks} rank(s): kill {kill + 1}/{kills}")
            landed += _start_and_kill([*words, "--out", str(broken)], broken, chance, kill % 2 == 0)
            partial = broken / f"{FILE_NAME}.partial"
            in_save += partial.exists()
            partial.unlink(missing_ok=True)  # or it would be counted again
        run([*words, "--out", broken])
        ours, theirs = (load_checkpoint(f / FILE_NAME).weights for f in (broken, unbroken))
        return {
            "ranks": ranks,
            "kills": landed,
            "kills_during_a_save": in_save,
            "same_weights": all(torch.equal(ours[name], theirs[name]) for name in theirs),
            "same_metrics": _without_clock(broken) == _without_clock(unbroken),
        }


def _start_and_kill(words: list[str], folder: Path, chance: random.Random, in_save: bool) -> bool:
    goal = max((line["step"] for line in read_metrics(folder)), default=0) + chance.randint(1, 3)
    quiet = subprocess.DEVNULL
    child = psutil.Popen(words, stdout=quiet, stderr=quiet)
    while child.poll() is None and all(line["step"] < goal for line in read_metrics(folder)):
        time.sleep(0.005)
    if child.poll():
        raise UserError(f"A resumed run failed by itself: {subprocess.list2cmdline(words)}")
    victims = [child, *child.children(recursive=True)] if child.poll() is None else []
    while in_save and child.poll() is None and not (folder / f"{FILE_NAME}.partial").exists():
        time.sleep(0.0005)
    time.sleep(chance.uniform(0, 0.003 if in_save else 0.03))
    landed = child.poll() is None
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    child.wait()
    return landed


def _without_clock(folder: Path) -> list[dict]:
    return [line | {"train_seconds": None} for line in read_metrics(folder)]
