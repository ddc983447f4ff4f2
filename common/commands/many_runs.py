"""Run 01 many times. Each run has its own process, so that no edit can reach into the next run."""

import json
import os
import signal
import subprocess
import time
from collections import deque
from pathlib import Path

import psutil
import torch

from ..distributed import World
from ..flags.config_file import as_words
from ..flags.parser import Flags, build_parser
from ..formats.metrics import DIVERGENCE, METRICS, SUMMARY
from ..formats.runfolder import RunFolder
from ..precision import select_device
from ..run.signals import StopRequest
from ..support.errors import UserError, printable
from .launcher import ROOT, command, last_words

TRAINER = ROOT / "ch05_training_speed" / "01_opt_single_gpu.py"
OUTPUT = "output.txt"  # what a run printed
START_SECONDS = 10  # a guess at what a run spends on loading torch, evaluating and saving
Slot = tuple[Flags, dict[str, str]]  # a share of the machine: its flags and environment variables


def plan_of(flags: Flags) -> dict:
    """plan.py's figures. An edit is left out, unless the first weights may need it."""
    wanted = flags if "init_from" in flags else flags | {"edit": None}
    words = [*command(ROOT / "scripts" / "plan.py"), *as_words(wanted, build_parser("train"))]
    done = subprocess.run([*words, "--json"], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UserError(last_words(done.stderr, done.returncode))
    return json.loads(done.stdout[done.stdout.rindex('{\n "') :])  # an edit may have printed too


def share_machine(device_request: str, plans: list[dict]) -> list[Slot]:
    """A run for each GPU, or for each core as far as the memory goes. Separate runs need not wait
    for each other, as one run's threads do. But runs against the clock get the whole CPU."""
    device, _ = select_device(device_request)
    if device.type != "cpu" and ":" not in device_request and torch.accelerator.device_count() > 1:
        cards = range(torch.accelerator.device_count())
        return [({"device": f"{device.type}:{index}"}, {}) for index in cards]
    if device.type != "cpu" or any(plan["minutes"] for plan in plans):
        return [({}, {})]
    needed = max(plan["estimated_bytes"] for plan in plans)
    fit = int(0.8 * min(psutil.virtual_memory().available, plans[0]["available_bytes"]) / needed)
    count = max(min(torch.get_num_threads(), fit), 1)
    return [({}, {"OMP_NUM_THREADS": str(torch.get_num_threads() // count)})] * count


def has_ended(folder: Path) -> bool:
    return (folder / SUMMARY).exists() or (folder / DIVERGENCE).exists()


def train_all(runs: dict[Path, Flags], slots: list[Slot]) -> None:
    """A run that has ended is not repeated, and one that was stopped is resumed."""
    waiting = deque(folder for folder in runs if not has_ended(folder))
    running: dict[int, tuple[Path, subprocess.Popen]] = {}  # by slot
    stop, alone = StopRequest(announce=False, owns_process=False), World(torch.device("cpu"))
    try:
        while (waiting or running) and not stop.signal:
            for slot, (flags, variables) in enumerate(slots):
                if slot in running and running[slot][1].poll() is not None and not stop.signal:
                    _report(*running.pop(slot), runs)
                # The run of an experiment that was killed may still be going on.
                if slot in running or not waiting or RunFolder(waiting[0], alone).is_in_use():
                    continue
                if not has_ended(folder := waiting.popleft()):
                    running[slot] = folder, _start(folder, runs[folder] | flags, variables)
            time.sleep(0.05)
    finally:
        stop.close()
        for _, process in running.values():
            if stop.signal != signal.SIGINT:  # Ctrl-C has reached the runs too
                process.terminate()
        for _, process in running.values():
            process.wait()  # it saves first
    if stop.signal:
        print("Stopped. The same command goes on from here.", flush=True)
        raise KeyboardInterrupt


def _start(folder: Path, flags: Flags, variables: dict[str, str]) -> subprocess.Popen:
    if flags.get("no_save"):  # there is nothing to resume from
        (folder / METRICS).unlink(missing_ok=True)
    flags = {"sample_tokens": 0} | flags | {"out": folder, "resume": (folder / METRICS).exists()}
    words = [*command(TRAINER), *as_words(flags, build_parser("train"))]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / OUTPUT).open("wb") as file:
        return subprocess.Popen(words, env=os.environ | variables, stdout=file, stderr=file)


def _report(folder: Path, process: subprocess.Popen, runs: dict[Path, Flags]) -> None:
    if not has_ended(folder):
        why = last_words((folder / OUTPUT).read_text("utf-8", "replace"), process.returncode)
        raise UserError(f"A run failed: {why} (All that it printed is in {folder / OUTPUT}.)")
    outcome = "finished" if (folder / SUMMARY).exists() else "diverged"
    print(printable(f"{sum(map(has_ended, runs))}/{len(runs)} {folder} {outcome}"), flush=True)
