"""Ways to start the scripts, and small models and texts to give them."""

import contextlib
import io
import json
import os
import random
import runpy
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench import faults
from bench.launch import DDP, FSDP, ORIG, ROOT, TUNED, command
from common.building.architectures import ARCHITECTURES, model_with
from common.config import ModelConfig, RunConfig, Speedups
from common.formats.checkpoint import load_checkpoint
from common.formats.metrics import read_metrics
from common.kernels.apply import INFERENCE, apply_speedups
from common.precision import PrecisionError, choose_precision, detect_hardware, select_device
from common.run.runlog import Run
from forked import run_ranks

__all__ = ["DDP", "FSDP", "ORIG", "ROOT", "TUNED", "command"]

WITH_ROOT = {"PYTHONPATH": str(ROOT)}
SCRIPTS = ROOT / "scripts"
CPU = torch.device("cpu")
SMALL = ModelConfig(vocab_size=257, context_length=16, emb_dim=32, n_heads=2, n_layers=2)
QWEN = replace(SMALL, arch="qwen3")
BRIEF = ["--device", "cpu", "--precision", "fp32", "--eval-tokens", 128, "--sample-tokens", 0]
QUICK = [*BRIEF, "--tokenizer", "bytes", "--context-length", 16, "--batch-size", 4]
SLIGHT = [*QUICK, "--n-layers", 2, "--emb-dim", 32, "--n-heads", 2]
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and limits")


@dataclass
class Result:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.out + self.err
        return self

    def refused(self, *words):
        """One message that has all these words, and no traceback of ours."""
        assert self.code != 0
        messages = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert len(messages) == 1, self.err
        assert all(str(word) in messages[0] for word in words), messages[0]
        assert f'File "{ROOT / "common"}' not in self.err
        return self


def call(script, *flags):
    """Run a script in this process, which saves importing torch again."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", [str(word) for word in (script, *flags)]),
        mock.patch.object(sys, "path", list(sys.path)),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as stop:
            code = stop.code
    return Result(code, out.getvalue(), err.getvalue())


def start(words, env=None, **options):
    return subprocess.Popen(
        [str(word) for word in words],
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        **options,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=420)
    finally:
        process.kill()
    return Result(process.returncode, out, err)


def spawn(script, *flags, ranks=1, **options):
    """Run a script as a user would, in a process of its own."""
    return finish(start([*command(script, ranks), *flags], **options))


def as_json(commands):
    return json.dumps([[str(word) for word in words] for words in commands])


def fork_all(*commands, ranks):
    """Run scripts one after another, in ranks of their own that start at once."""
    return Result(*run_ranks([str(ROOT / "tests" / "several.py"), as_json(commands)], ranks, {}))


def fork(script, *flags, ranks):
    return fork_all([script, *flags], ranks=ranks)


def faulty_run(kills, ranks, **options):
    """The benchmark's fault run. Only the lives that are killed need real processes."""

    def unbroken(words):
        script = next(place for place, word in enumerate(words) if str(word).endswith(".py"))
        fork(*words[script:], ranks=ranks).ok()

    with mock.patch.object(faults, "run", unbroken):
        return faults.fault_run(kills, ranks, **options)


def on_stand_in(card, *commands, env=None):
    words = [str(ROOT / "tests" / "stand_in.py"), card, as_json(commands)]
    return Result(*run_ranks(words, 1, env or {}))


def wait_for_step(folder, step, process):
    deadline = time.monotonic() + 180
    while len(losses(folder)) < step:
        assert process.poll() is None, finish(process)
        assert time.monotonic() < deadline
        time.sleep(0.01)


def crash_after(step, script, *flags):
    end_step = Run.end_step

    def crashing(run, *values):
        end_step(run, *values)
        if run.step == step:
            sys.exit(9)

    with mock.patch.object(Run, "end_step", crashing):
        assert call(script, *flags).code == 9


def losses(folder, kind="train_loss"):
    return [line[kind] for line in read_metrics(Path(folder)) if kind in line]


def saved(folder):
    return load_checkpoint(Path(folder, "checkpoint.pt"))


def assert_same_run(a, b):
    ours, theirs = saved(a).weights, saved(b).weights
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    logs = [
        [line | {"train_seconds": 0, "tokens_per_second": 0} for line in read_metrics(Path(f))]
        for f in (a, b)
    ]
    assert logs[0] == logs[1]


def write_story(path="story.txt", words=400, seed=0):
    vocabulary = ["the", "cat", "sat", "on", "a", "mat", "and", "saw", "two", "dogs.\n"]
    Path(path).write_bytes(" ".join(random.Random(seed).choices(vocabulary, k=words)).encode())
    return path


def random_weights(cfg=SMALL):
    """No gain is 1 and no bias is 0, so that a swapped or dropped tensor shows."""
    return {
        k: v + 0.1 * torch.randn_like(v) for k, v in ARCHITECTURES[cfg.arch](cfg).weights().items()
    }


def sped_up(cfg, weights, speedups=INFERENCE, precision=None):
    model = model_with(cfg, weights)
    apply_speedups(model, speedups, precision)
    return model


def run_settings(**changes):
    settings = {"model": SMALL, "speedups": Speedups(), "data": [], "tokenizer": "bytes", "seed": 1}
    settings |= dict.fromkeys(("preset", "init_from", "encoding", "save_every"))
    settings |= {"context_length": 16, "batch_size": 4, "micro_batch_size": 2, "steps": 10}
    settings |= {"recipe": "tuned", "optimizer": "adamw", "lr": 1e-3, "weight_decay": 0.1}
    settings |= dict.fromkeys(("dry_run", "warmup_steps", "clip", "eval_every", "eval_tokens"), 0)
    return RunConfig(**settings | changes)


def on_cpu(name):
    return choose_precision(detect_hardware("cpu"), name)


def working_device(name):
    try:
        return select_device(name)[0]
    except PrecisionError as error:
        pytest.skip(f"no working {name} device: {str(error).partition('. ')[0]}")


def relative_error(ours, reference):
    return float((ours.detach().double() - reference.detach()).norm() / reference.detach().norm())
