"""No good model is lost: the best weights, divergence, damage, and stops at awkward moments."""

import json
import os
import random
import shlex
import signal
import string
import tracemalloc
import zipfile
from pathlib import Path

import psutil
import pytest
import torch

from common.display.compare import results_table
from common.display.plot import plot_runs
from common.distributed import World
from common.formats.checkpoint import load_checkpoint
from common.formats.metrics import read_metrics, read_summary
from common.formats.runfolder import RunFolder
from common.formats.torch_file import load_torch_file
from common.formats.weights import load_pretrained
from common.measure import evaluate
from common.run.divergence import Health
from common.run.runlog import Run
from common.support.errors import UserError
from common.text.corpus import builtin_text
from helpers import (
    CPU,
    DDP,
    SCRIPTS,
    SLIGHT,
    TUNED,
    assert_same_run,
    call,
    command,
    crash_after,
    finish,
    fork,
    losses,
    posix_only,
    saved,
    start,
    wait_for_step,
    write_story,
)

RUN = [*SLIGHT, "--out", "run", "--resume"]


@pytest.mark.slow
def test_an_overfitted_run_says_so_and_keeps_its_best_weights():
    Path("short.txt").write_text(builtin_text()[:500], encoding="utf-8")
    flags = ["--data", "short.txt", "--steps", 200, "--lr", 0.01, "--eval-every", 20]
    out = call(TUNED, *RUN, *flags, "--keep-every", 100).ok().out
    loss, step = min(
        (e["val_loss"], e["step"]) for e in read_metrics(Path("run")) if "val_loss" in e
    )
    best = load_checkpoint(Path("run/best.pt"))
    assert 0 < best.step == step < 200 and read_summary(Path("run"))["best_val_loss"] == loss
    assert "overfitted" in out and f"step {step}, loss {loss:.4f}" in out
    call(
        TUNED,
        *SLIGHT[:-6],
        "--data",
        "short.txt",
        "--init-from",
        "run/best.pt",
        "--steps",
        1,
        "--out",
        "b",
    ).ok()
    assert losses("b", "val_loss")[0] == pytest.approx(loss, abs=1e-5)
    heads = [
        load_pretrained(m).weights["out_head.weight"]
        for m in ("run", "run/step-200.pt", "run/step-100.pt")
    ]
    assert torch.equal(heads[0], heads[1]) and not torch.equal(heads[0], heads[2])


@pytest.mark.slow
@pytest.mark.parametrize("lr", [15, 1e3])
def test_a_diverging_run_spares_the_checkpoint_and_the_remedy_works(lr):
    call(TUNED, *RUN, "--steps", 20).ok()
    good, best = (Path("run", name).read_bytes() for name in ("checkpoint.pt", "best.pt"))
    flags = [*RUN, "--steps", 40, "--lr", lr, "--save-every", 2]
    message = call(TUNED, *flags).refused("step 20", "--resume --lr").err
    assert (Path("run/checkpoint.pt").read_bytes(), Path("run/best.pt").read_bytes()) == (
        good,
        best,
    )
    before = losses("run", "val_loss")[2]
    call(TUNED, *flags, *shlex.split(message.partition("rate, add ")[2])).ok()
    assert saved("run").step == 40 and losses("run", "val_loss")[-1] < before


def test_weights_are_judged_against_the_best_that_the_run_has_had():
    health = Health(vocab_size=50_000)
    assert not any(health.judge_weights(loss) for loss in (11.9, 3.0, 4.5))
    assert "risen from 3 to 7.5" in health.judge_weights(7.5)
    assert "untrained model's is 11.9" in health.judge_weights(14.0)
    assert not health.judge_weights(3.1) and "not finite" in health.judge_weights(float("nan"))


@pytest.mark.slow
@pytest.mark.parametrize("hard_share", [0.03, 0.3])
def test_easy_text_followed_by_hard_is_not_divergence(hard_share):
    noise = "".join(random.Random(0).choices(string.ascii_letters, k=int(14_000 * hard_share)))
    Path("sorted.txt").write_text("all is well. " * int(1000 * (1 - hard_share)) + noise)
    flags = [
        "--data",
        "sorted.txt",
        "--val-data",
        write_story(),
        "--batch-size",
        1,
        "--n-layers",
        1,
    ]
    call(TUNED, *RUN, *flags, "--steps", 400, "--save-every", 7, "--lr", 0.004).ok()
    assert saved("run").step == 400 and not Path("run/diverged.pt").exists()


@pytest.mark.slow
def test_a_long_stretch_of_high_losses_is_saved_and_goes_on_if_the_weights_are_sound(monkeypatch):
    end_step = Run.end_step  # as if every batch from step 30 on were far harder
    monkeypatch.setattr(
        Run, "end_step", lambda run, loss, norm: end_step(run, loss + 9 * (run.step > 30), norm)
    )
    assert "probably become harder" in call(TUNED, *RUN, "--steps", 100).ok().out
    assert saved("run").step == 100 > load_checkpoint(Path("run/checkpoint-previous.pt")).step > 80


@pytest.mark.parametrize("sound", [True, False])
def test_an_error_in_mid_run_saves_first_if_the_weights_are_sound(sound, monkeypatch):
    flags = [*SLIGHT, "--steps", 6, "--save-every", 2, "--resume"]
    call(TUNED, *flags, "--out", "unbroken").ok()
    scale, calls = torch.amp.GradScaler.unscale_, []

    def failing(scaler, optimizer):
        calls.append(optimizer)
        if len(calls) == 4:
            optimizer.param_groups[1]["params"][-1].data.mul_(1 if sound else 1e4)
            raise UserError("A bad token.")
        scale(scaler, optimizer)

    monkeypatch.setattr(torch.amp.GradScaler, "unscale_", failing)
    call(TUNED, *flags, "--out", "run").refused("A bad token")
    assert saved("run").step == (3 if sound else 2)
    call(TUNED, *flags, "--out", "run").ok()
    assert_same_run("run", "unbroken")


def test_a_mistyped_folder_and_a_damaged_best_are_not_passed_over_in_silence():
    assert "no run to resume in run" in call(TUNED, *RUN, "--steps", 1).ok().out
    Path("run/best.pt").write_bytes(b"cut short")
    assert "best.pt was damaged" in call(TUNED, *RUN, "--steps", 2).ok().out
    assert Path("run/best-damaged.pt").read_bytes() == b"cut short"


@pytest.mark.slow
def test_a_long_runs_log_is_never_in_memory_whole():
    Path("run").mkdir()
    with Path("run/metrics.jsonl").open("w") as log:
        for step in range(1, 40_001):
            print(json.dumps({"step": step, "tokens": step, "train_loss": 1 / step}), file=log)
    plot_runs([Path("run")], Path("first.svg"))  # loads matplotlib, which is not what is measured
    tracemalloc.start()
    RunFolder(Path("run"), World(CPU)).rewind(39_999)
    plot_runs([Path("run")], Path("chart.svg"))
    results_table([Path("run")])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(losses("run")) == 39_999 and peak < 6e6  # as a list, it would take 15 MB


def test_a_best_loss_on_another_sample_is_not_compared_and_its_weights_stay():
    call(TUNED, *RUN, "--steps", 2).ok()
    best = Path("run/best.pt").read_bytes()
    call(TUNED, *RUN, "--steps", 3, "--eval-tokens", 32).ok()
    assert Path("run/step-2.pt").read_bytes() == best
    assert load_checkpoint(Path("run/best.pt")).step == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:999])]
)
def test_a_damaged_checkpoint_falls_back_on_the_one_before(damage):
    flags = [*SLIGHT, "--steps", 6, "--save-every", 2, "--resume"]
    call(TUNED, *flags, "--out", "unbroken").ok()
    crash_after(5, TUNED, *flags, "--out", "run")
    damage(Path("run/checkpoint.pt"))
    assert "from step 2" in call(SCRIPTS / "sample.py", "--model", "run").ok().err
    crash_after(5, TUNED, *flags, "--out", "run")
    assert load_checkpoint(Path("run/checkpoint-previous.pt")).step == 2  # not the damaged one
    call(TUNED, *flags, "--out", "run").ok()
    assert_same_run("run", "unbroken")


def test_no_flipped_bit_in_the_archives_directory_gives_a_wrong_tensor():
    tensors, path = [torch.arange(64.0), torch.ones(64)], Path("file.pt")
    with path.open("wb") as file:
        torch.save(tensors, file)
    sound = path.read_bytes()
    name = sound.rindex(b"archive/data/1")
    assert name > zipfile.ZipFile(path).start_dir
    refused = 0
    for place in range(name - 46, name + 14):
        for bit in range(8):
            path.write_bytes(sound[:place] + bytes([sound[place] ^ 1 << bit]) + sound[place + 1 :])
            try:
                assert all(map(torch.equal, load_torch_file(path), tensors)), (place - name, bit)
            except UserError:
                refused += 1
    assert refused > 100


def test_a_newer_or_incomplete_checkpoint_is_called_that():
    call(TUNED, *RUN, "--steps", 1).ok()
    contents = torch.load("run/checkpoint.pt")
    torch.save(contents | {"cfg": contents["cfg"] | {"novelty": 1}}, "run/checkpoint.pt")
    call(TUNED, *RUN).refused("novelty", "Upgrade")
    del contents["weights"]["final_norm.bias"]
    torch.save(contents, "run/checkpoint.pt")
    call(TUNED, *RUN, "--steps", 2).refused("lacks final_norm.bias")


def test_a_garbled_line_in_the_log_is_passed_over():
    call(TUNED, *RUN, "--steps", 1).ok()
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": "x"}\n{"step": 1, "val_loss": null}\n')
    call(TUNED, *RUN, "--steps", 2).ok()
    assert len(losses("run")) == 2


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("stop", ["SIGHUP", "SIGTERM"])
def test_a_stop_in_the_middle_of_an_evaluation_saves_at_once(stop, monkeypatch, request):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    flags = [*SLIGHT, "--steps", 4, "--eval-every", 2, "--eval-tokens", 640, "--resume"]
    call(TUNED, *flags, "--out", "unbroken").ok()
    read, scored = evaluate.read_windows, []

    def interrupted(*batch):
        if len(losses("run")) == 2:
            scored.append(batch)
            os.kill(os.getpid(), getattr(signal, stop))
        return read(*batch)

    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "read_windows", interrupted)
        assert call(TUNED, *flags, "--out", "run").code == 128 + getattr(signal, stop)
    assert len(scored) == 1 and saved("run").step == 2  # one batch of the ten
    call(TUNED, *flags, "--out", "run").ok()
    assert_same_run("run", "unbroken")


@posix_only
@pytest.mark.slow
def test_ranks_whose_launcher_is_killed_save_and_name_it_in_the_command():
    launcher = start([*command(DDP, 2), *RUN, "--steps", 10**6])
    wait_for_step("run", 2, launcher)
    workers = psutil.Process(launcher.pid).children()
    launcher.kill()
    assert "torch.distributed.run" in finish(launcher).out.partition("To continue:")[2]
    assert not psutil.wait_procs(workers, 60)[1] or all(w.status() == "zombie" for w in workers)
    assert saved("run").step == len(losses("run"))


@pytest.mark.slow
def test_a_rank_that_tokenises_is_waited_for_past_the_time_limit():
    """The first thing that a rank waits in, once it has its tokens, must allow days."""
    Path("spy.py").write_text(f"""
import os, runpy, sys, torch, torch.distributed as dist
sys.path.insert(0, {str(DDP.parents[1])!r})
from common.planning import plan
limits, open_dataset = [], plan.open_dataset
def watched(collective):
    def wait(*args, group=None, **named):
        backend = (group or dist.group.WORLD)._get_backend(torch.device("cpu"))
        limits.append(backend.options._timeout.total_seconds())
        return collective(*args, group=group, **named)
    return wait
def tokenise(*args, **named):
    dataset = open_dataset(*args, **named)
    limits.clear()
    return dataset
dist.all_reduce, dist.all_gather_object = map(watched, (dist.all_reduce, dist.all_gather_object))
plan.open_dataset = tokenise
runpy.run_path({str(DDP)!r}, run_name="__main__")
open(os.environ["RANK"], "w").write(f"{{limits[0]}} {{limits[1]}}")
""")
    fork(Path("spy.py"), *RUN, "--steps", 1, "--rank-timeout", 300, ranks=2).ok()
    for rank in "01":
        first, second = map(float, Path(rank).read_text().split())
        assert first > 24 * 3600 and second == 300
