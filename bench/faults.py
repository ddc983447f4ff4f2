"""Break a run again and again, resume it each time, and compare the end with an unbroken run."""

import random
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch

from common.formats.checkpoint import BEST, FILE_NAME, load_checkpoint
from common.formats.metrics import read_metrics
from common.support.errors import UserError

from .launch import DDP, FSDP, TUNED, command, kill, progress, run, table

STEPS_PER_KILL = 8  # a life lasts up to five steps, so the run cannot end before its last kill
FLAGS = (
    *("--device", "cpu", "--preset", "tiny", "--tokenizer", "bytes", "--dropout", "0.1"),
    *("--context-length", "32", "--batch-size", "4", "--sample-tokens", "0"),
    *("--save-every", "2", "--eval-every", "3", "--eval-tokens", "128", "--resume"),
)
Fault = Callable[[list[str], Path], dict | None]  # breaks a run, and may say how often


def fault_runs(kills: int) -> list[dict]:
    results = [fault_run(kills - kills // 2, ranks=1), fault_run(kills // 2, ranks=2)]
    results += [fault_run(max(kills // 5, 1), ranks=2, sharded=True), *other_faults()]
    header = [name.replace("_", " ").capitalize() for name in results[0]]
    print(f"\n{table(header, [list(result.values()) for result in results])}", flush=True)
    return results


def fault_run(kills: int, ranks: int, seed: int = 0, sharded: bool = False) -> dict:
    words = [*command(FSDP if sharded else DDP if ranks > 1 else TUNED, ranks), *FLAGS]
    words += ["--steps", str(STEPS_PER_KILL * (kills + 1))]
    fault = partial(_kill_again_and_again, kills=kills, chance=random.Random(seed))
    return _try_faults(words, ranks, {"SIGKILL, 03" if sharded else "SIGKILL": fault})[0]


def other_faults() -> list[dict]:
    faults: dict[str, Fault] = {
        "SIGHUP": partial(_stop, number=signal.SIGHUP, step=4),
        "SIGTERM in an evaluation": partial(_stop, step=15),
        "a flipped bit": _flip_a_bit,
        "divergence": _diverge,
    }
    flags = [*FLAGS, "--steps", "30", "--eval-every", "15", "--eval-tokens", "8192"]
    alone = _try_faults([*command(TUNED), *flags], 1, faults)
    return alone + _try_faults([*command(DDP, 2), *flags], 2, faults)


def _try_faults(words: list[str], ranks: int, faults: dict[str, Fault]) -> list[dict]:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        run([*words, "--out", unbroken := Path(folder, "unbroken")])
        for name, fault in faults.items():
            progress(f"{ranks} rank(s): {name}")
            broken = Path(folder, name)
            result = {"fault": name, "ranks": ranks, "kills": 1, "kills_during_a_save": 0}
            result |= fault([*words, "--out", str(broken)], broken) or {}
            run([*words, "--out", broken])
            results.append(result | _compare(broken, unbroken))
    return results


def _kill_again_and_again(words: list, folder: Path, kills: int, chance: random.Random) -> dict:
    landed = in_save = 0
    for number in range(kills):
        progress(f"  kill {number + 1}/{kills}")
        child = _start_until(words, folder, _last_step(folder) + chance.randint(1, 3))
        victims = [child, *child.children(recursive=True)] if child.poll() is None else []
        aim_at_save = number % 2 == 0
        while aim_at_save and child.poll() is None and not _is_saving(folder):
            time.sleep(0.0005)
        time.sleep(chance.uniform(0, 0.003 if aim_at_save else 0.03))
        landed += child.poll() is None
        kill(victims)
        child.wait()
        in_save += _is_saving(folder)
        (folder / f"{FILE_NAME}.partial").unlink(missing_ok=True)  # or it would count again
    return {"kills": landed, "kills_during_a_save": in_save}


def _stop(words: list[str], folder: Path, number: int = signal.SIGTERM, step: int = 6) -> None:
    child = _start_until(words, folder, step)
    child.send_signal(number)
    child.wait()
    if load_checkpoint(folder / FILE_NAME).step != _last_step(folder):
        raise UserError(f"Signal {number} stopped a run, which did not save. Please report it.")


def _flip_a_bit(words: list[str], folder: Path) -> None:
    _stop(words, folder)
    contents = bytearray((folder / FILE_NAME).read_bytes())
    contents[len(contents) // 2] ^= 1
    (folder / FILE_NAME).write_bytes(contents)


def _diverge(words: list[str], folder: Path) -> None:
    """The resume that follows takes its rate from the checkpoint, which must be as it was."""
    _stop(words, folder)
    with suppress(UserError):
        run([*words, "--lr", "100"])
        raise RuntimeError("A run at a learning rate of 100 ended as if all were well.")


def _start_until(words: list[str], folder: Path, step: int) -> psutil.Popen:
    child = psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while child.poll() is None and _last_step(folder) < step:
        time.sleep(0.005)
    if child.poll():
        raise UserError(f"A resumed run failed by itself: {shlex.join(words)}")
    return child


def _is_saving(folder: Path) -> bool:
    """Each of the two checkpoints has at most one folder of shards, so a third is being written."""
    return (folder / f"{FILE_NAME}.partial").exists() or len(list(folder.glob("shards-*"))) > 2


def _last_step(folder: Path) -> int:
    return max((line["step"] for line in read_metrics(folder)), default=0)


def _compare(*folders: Path) -> dict:
    same = []
    for name in (FILE_NAME, BEST):
        ours, theirs = (load_checkpoint(folder / name).weights for folder in folders)
        same += [torch.equal(ours[key], theirs[key]) for key in theirs]
    untimed = {"train_seconds": None, "tokens_per_second": None}
    logs = [[line | untimed for line in read_metrics(folder)] for folder in folders]
    return {"same_weights": all(same), "same_metrics": logs[0] == logs[1]}
