"""Run a training script in a fresh process, and read back what it recorded."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil

from common.commands.launcher import ROOT, command, last_words, local_launch  # noqa: F401
from common.formats.metrics import read_metrics, read_summary
from common.support.errors import UserError
from common.support.table import table

ORIG = ROOT / "ch05_training_speed" / "00_orig.py"
TUNED = ORIG.with_name("01_opt_single_gpu.py")
DDP = ORIG.with_name("02_opt_multi_gpu_ddp.py")
FSDP = ORIG.with_name("03_opt_multi_gpu_fsdp.py")
TIMING_ONLY = ("--eval-every", "0", "--eval-tokens", "1", "--no-save", "--sample-tokens", "0")
WARM_UP_STEPS = 1  # after a first pass that is not timed at all; it allocates AdamW's state


def run(words: Sequence[object], env: Mapping[str, str] | None = None) -> str:
    """The command's output. If it fails, a UserError with its last words."""
    line, variables = [str(word) for word in words], os.environ | dict(env or {})
    done = subprocess.run(line, env=variables, capture_output=True, errors="replace")
    if done.returncode:
        raise UserError(last_words(done.stderr, done.returncode))
    return done.stdout


@contextmanager
def running(words: Sequence[object], log: Path, **options: Any) -> Iterator[subprocess.Popen]:
    """A process that ends with the block, as do its children. What it prints goes to `log`."""
    with log.open("wb") as file:
        options.setdefault("stdout", file)
        process = subprocess.Popen([str(word) for word in words], stderr=file, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            parent = psutil.Process(process.pid)
            kill([parent, *parent.children(recursive=True)])
        process.communicate()


def kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def train(
    script: Path, flags: Sequence[object], ranks: int = 1, env: Mapping[str, str] | None = None
) -> dict:
    """summary.json, with the lines of metrics.jsonl under "metrics"."""
    with tempfile.TemporaryDirectory() as folder:
        run([*command(script, ranks), *flags, "--out", folder], env)
        return read_summary(Path(folder)) | {"metrics": read_metrics(Path(folder))}


@dataclass
class Timings:
    """One contestant's rounds."""

    rounds: list[list[float]] = field(default_factory=list)  # tokens a second, step by step
    peak_memory_bytes: int = 0
    compile_seconds: float = 0.0

    def add(self, summary: dict) -> None:
        rates = summary["recent_tokens_per_second"]
        self.rounds.append(rates[WARM_UP_STEPS:] or rates)
        self.peak_memory_bytes = max(self.peak_memory_bytes, summary["peak_memory_bytes"])
        compiling = summary["other_seconds"].get("compiling", 0.0)
        self.compile_seconds = max(self.compile_seconds, compiling)  # later rounds find a cache

    @property
    def medians(self) -> list[float]:
        return [statistics.median(rates) for rates in self.rounds]

    @property
    def median(self) -> float:
        return statistics.median(self.medians)

    @property
    def spread(self) -> tuple[float, float]:
        """Slowest and fastest round; with one round, slowest and fastest step."""
        values = self.medians if len(self.rounds) > 1 else self.rounds[0]
        return min(values), max(values)

    def as_json(self) -> dict:
        return {"tokens_per_second": self.median, "spread": self.spread} | asdict(self)

    def speed_text(self) -> str:
        return "{:,.0f} ({:,.0f} to {:,.0f})".format(self.median, *self.spread)


def median_and_range(values: Sequence[float], style: str) -> str:
    median, low, high = statistics.median(values), min(values), max(values)
    return f"{median:{style}}" + (f" ({low:{style}} to {high:{style}})" if low < high else "")


def titled_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return f"\n{title}\n\n{table(header, rows)}\n"


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
