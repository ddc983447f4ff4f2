"""The training scripts, from the outside."""

import copy
import json
import math
import os
import platform
import re
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from common import session
from common.formats.metrics import read_metrics, read_summary
from common.run import evaluation, warmup
from common.text.corpus import NAMED_TEXTS
from helpers import (
    BRIEF,
    DDP,
    ORIG,
    QUICK,
    ROOT,
    SLIGHT,
    TUNED,
    assert_same_run,
    call,
    fork,
    losses,
    posix_only,
    saved,
    spawn,
    write_story,
)


@pytest.mark.slow
def test_02_learns_in_fp16():
    flags = [*QUICK, "--n-layers", 1, "--precision", "fp16", "--steps", 14, "--out", "run"]
    out = fork(DDP, *flags, ranks=2).ok().out
    before, *_, after = losses("run", "val_loss")
    assert after < before - 0.5 and out.count("Compute dtype") == 1 and "100.0% fp16" in out


@pytest.mark.slow
@pytest.mark.unabridged
def test_what_the_reader_sees_and_keeps():
    flags = ["--steps", 3, "--batch-size", 4, "--micro-batch-size", 1, "--context-length", 8]
    result = call(TUNED, *BRIEF, *flags, "--sample-tokens", 5, "--profile", "--tensorboard").ok()
    [folder] = Path("runs").iterdir()
    for text in ("tiny: 13,658,624 parameters", "tokens/s", "left", "Peak memory", "Every effort"):
        assert text in result.out
    assert "\r" not in result.out + result.err
    steps = [(line["step"], line["tokens"]) for line in read_metrics(folder) if "tokens" in line]
    assert steps == [(1, 32), (2, 64), (3, 96)]
    assert losses(folder)[0] == pytest.approx(math.log(50257), abs=0.2)
    summary = read_summary(folder)
    speeds = losses(folder, "tokens_per_second")  # of each step, so the run's lies between them
    assert min(speeds) <= summary["tokens_per_second"] <= max(speeds)
    assert f"{summary['tokens_per_second']:,.0f} tokens/s: 96 tokens" in result.out
    assert summary["val_loss"] == losses(folder, "val_loss")[-1]
    assert summary["peak_memory_bytes"] > 16 * summary["parameters"]
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert "Costliest operators" in result.out
    assert json.loads((folder / "trace.json").read_bytes())["traceEvents"]

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.value for event in events] == pytest.approx(losses(folder))


@pytest.mark.slow
@posix_only
def test_a_terminal_gets_a_bar():
    import fcntl
    import pty
    import termios

    shown = []
    words = [sys.executable, *map(str, [TUNED, *QUICK, "--steps", 3])]
    leader, follower = pty.openpty()
    fcntl.ioctl(follower, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with subprocess.Popen(words, stdout=follower, stderr=follower):
        os.close(follower)
        while b"Written" not in b"".join(shown):
            shown.append(os.read(leader, 4096))
    os.close(leader)
    assert re.search(rb"step 3/3 \|.+\| loss \d.+tokens/s.+left", b"".join(shown))


@pytest.mark.slow
def test_accumulation_and_ddp_train_the_same_problem():
    flags = [*QUICK, "--steps", 8, "--eval-tokens", 16]  # two ranks, one validation window
    call(TUNED, *flags, "--out", "one").ok()
    call(TUNED, *flags, "--micro-batch-size", 1, "--out", "accumulated").ok()
    call(DDP, *flags, "--out", "plain-python").ok()
    fork(DDP, *flags, "--micro-batch-size", 1, "--out", "ddp", ranks=2).ok()
    for other in ("accumulated", "plain-python", "ddp"):
        assert losses(other) == pytest.approx(losses("one"), abs=1e-4)
        assert losses(other, "val_loss") == pytest.approx(losses("one", "val_loss"), abs=1e-4)
        assert read_summary(Path(other))["tokens"] == 8 * 4 * 16


def test_01_with_the_books_recipe_follows_00():
    flags = [*QUICK, "--steps", 6, "--dropout", 0]
    call(ORIG, *flags, "--out", "00").ok()
    call(TUNED, *flags, "--recipe", "book", "--out", "01").ok()
    assert losses("01") == pytest.approx(losses("00"), abs=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_making_adamws_state_early_changes_no_bit(optimizer, monkeypatch):
    flags = [*SLIGHT, "--steps", 3, "--optimizer", optimizer]
    call(TUNED, *flags, "--out", "early").ok()
    monkeypatch.setattr("common.run.warmup._make_adamw_state", lambda optimizer: None)
    call(TUNED, *flags, "--out", "late").ok()
    assert_same_run("early", "late")
    torch.testing.assert_close(saved("early").optimizer, saved("late").optimizer, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_activation_checkpointing_saves_memory_that_the_system_can_see():
    flags = [TUNED, *QUICK, "--context-length", 256, "--batch-size", 8, "--n-layers", 12]
    peaks = []
    for switch in ("--no-activation-checkpointing", "--activation-checkpointing"):
        fork(*flags, "--steps", 2, "--no-save", switch, "--out", switch[2:], ranks=1).ok()
        peaks.append(read_summary(Path(switch[2:]))["peak_memory_bytes"])
    kept = 11 * 2048 * 12 * 128 * 4  # blocks, tokens, widths kept in each, width, bytes
    assert peaks[0] - peaks[1] > 0.7 * kept


@pytest.mark.slow
def test_watching_does_not_disturb_training():
    flags = [*QUICK, "--steps", 5, "--dropout", 0.2]
    call(TUNED, *flags, "--eval-every", 0, "--out", "quiet").ok()
    call(TUNED, *flags, "--eval-every", 1, "--save-every", 1, "--out", "watched").ok()
    assert losses("quiet") == losses("watched")
    assert len(losses("quiet", "val_loss")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_fp16_overflow_skips_the_step_and_lowers_the_scale(optimizer, monkeypatch):
    flags = [*QUICK, "--precision", "fp16", "--optimizer", optimizer, "--warmup-steps", 0]
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *a, **k: scaler(*a, 2.0**40, **k))
    call(TUNED, *flags, "--steps", 2, "--out", "run").ok()
    assert saved("run").scaler["scale"] == 2.0**38
    assert read_summary(Path("run"))["skipped_steps"] == 2
    before, after = losses("run", "val_loss")
    assert after == before


def test_clipping_sees_unscaled_gradients_and_acts(monkeypatch):
    after, step = [], torch.amp.GradScaler.step

    def spy(scaler, optimizer):
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        after.append(torch.cat([g.flatten() for g in gradients]).double().norm().item())
        step(scaler, optimizer)

    monkeypatch.setattr(torch.amp.GradScaler, "step", spy)
    for name, clip in (("fp32", 0), ("fp16", 0.25)):
        call(TUNED, *SLIGHT, "--dry-run", "--precision", name, "--clip", clip, "--out", name).ok()
    assert losses("fp32", "grad_norm") == pytest.approx(after[:1], rel=1e-4)
    assert losses("fp16", "grad_norm") == pytest.approx(after[:1], rel=0.01)
    assert after[-1] == pytest.approx(0.25, rel=1e-4)


def test_the_clock_leaves_out_warming_up_evaluating_and_saving(monkeypatch):
    """On a pretend clock, a training pass takes 1 s and anything else 1,000 s."""
    time = SimpleNamespace(now=0)

    def takes(seconds, work):
        def timed(*args, **kwargs):
            time.now += seconds
            return work(*args, **kwargs)

        return timed

    monkeypatch.setattr("common.measure.timing.now", lambda device: time.now)
    monkeypatch.setattr(torch.amp.GradScaler, "update", takes(1, torch.amp.GradScaler.update))
    monkeypatch.setattr(torch, "save", takes(1000, torch.save))
    for module, name in ((evaluation, "evaluate"), (warmup, "_one_pass")):
        monkeypatch.setattr(module, name, takes(1000, getattr(module, name)))
    call(TUNED, *SLIGHT, "--steps", 4, "--eval-every", 2, "--save-every", 3, "--out", "run").ok()
    summary = read_summary(Path("run"))
    assert summary["train_seconds"] == 4 and summary["tokens_per_second"] == 4 * 16
    assert summary["other_seconds"] == {"warm-up": 1000, "evaluating": 3000, "saving": 5000}


@pytest.mark.slow
def test_ranks_draw_different_dropout_and_communicate_once_a_step():
    Path("same.txt").write_text("a" * 999)  # only dropout can tell the ranks' losses apart
    Path("spy.py").write_text(f"""
import json, os, runpy, sys
sys.path.insert(0, {str(ROOT)!r})
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from common.run.runlog import Run
seen, sent, wrap, end_step = [], [], DDP.__init__, Run.end_step
def count(state, bucket):
    sent.append(bucket.index())
    return allreduce_hook(None, bucket)
DDP.__init__ = lambda ddp, *a, **k: wrap(ddp, *a, **k) or ddp.register_comm_hook(None, count)
Run.end_step = lambda run, *a: seen.append([a[0].item(), sent.count(0)]) or end_step(run, *a)
runpy.run_path({str(DDP)!r}, run_name="__main__")
json.dump(seen, open(os.environ["RANK"], "w"))
""")
    flags = [*SLIGHT, "--data", "same.txt", "--dropout", 0.3, "--micro-batch-size", 1, "--steps", 3]
    fork(Path("spy.py"), *flags, ranks=2).ok()
    first, second = (json.loads(Path(rank).read_text()) for rank in "01")
    assert [sent for _, sent in first] == [2, 3, 4]  # one in warm-up, and not two a step
    assert all(a[0] != b[0] for a, b in zip(first, second, strict=True))


def test_the_learning_rate_warms_up_and_decays(monkeypatch):
    rates, step = [], torch.amp.GradScaler.step

    def spy(scaler, optimizer):
        rates.append(optimizer.param_groups[0]["lr"])
        step(scaler, optimizer)

    monkeypatch.setattr(torch.amp.GradScaler, "step", spy)
    call(TUNED, *QUICK, "--steps", 5, "--warmup-steps", 2, "--lr", 0.001).ok()
    assert rates == pytest.approx([0.0005, 0.001, 0.001, 0.00055, 0.0001])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_ddp_matches_eager_and_never_recompiles():
    flags = [*SLIGHT, "--n-layers", 1, "--steps", 4, "--eval-every", 2, "--micro-batch-size", 1]
    call(TUNED, *flags, "--out", "eager").ok()
    logs = {"TORCH_LOGS": "recompiles,graph_breaks"}
    result = spawn(DDP, *flags, "--compile", "--out", "compiled", ranks=2, env=logs).ok()
    assert losses("compiled") == pytest.approx(losses("eager"), abs=1e-4)
    assert not re.search(r"Recompiling function \w+ in \S*common|common\S+model\.py", result.err)
    assert "compiling" in read_summary(Path("compiled"))["other_seconds"]
    assert not any("_orig_mod" in name or "module" in name for name in saved("compiled").weights)


@pytest.mark.slow
def test_without_a_compiler(monkeypatch):
    broken = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("empty").resolve())}
    spawn(TUNED, *QUICK, "--dry-run", "--compile", env=broken).refused("compiler", "--no-compile")

    monkeypatch.setattr("common.planning.plan._should_compile", lambda *args: (True, "on"))
    monkeypatch.setattr("common.planning.speedups.why_compile_fails", lambda device: "no Triton")
    assert (
        "off: a trial compilation failed (no Triton)" in call(TUNED, *QUICK, "--dry-run").ok().out
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--steps", 0], ["--steps", "at least 1"]),
        (["--lr", "nan"], ["--lr"]),
        (["--dropout", 1], ["--dropout", "below 1"]),
        (["--steps", 2, "--epochs", 1, "--resume"], ["not both", "--out"]),
        (["--micro-batch-size", 3], ["does not divide", "1, 2 or 4"]),
        (["--precision", "tf32"], ["no TF32"]),
        (["--device", "gpu"], ["Unknown device"]),
        (["--device", "cuda:99"], ["not available"]),
        (["--pin-memory"], ["cannot act here"]),
        (["--encoding", "hex"], ["not a text encoding"]),
        (["--tokenizer", "nowhere"], ["vocab.json"]),
        (["--preset", "1558m", "--context-length", 500_000], ["GB of memory", "smaller"]),
        (["--epochs", "1e308"], ["--epochs", "at most"]),
        (["--out", "~nosuchuser/run"], ["no such user"]),
        (["--emb-dim", 130], ["--emb-dim 128", "--n-heads 5"]),
        (["--arch", "qwen3", "--emb-dim", 36], ["even width", "--emb-dim 32", "--n-heads 3"]),
        (["--init-from", "gpt2", "--n-layers", 2], ["leave out --n-layers"]),
        (["--stepz", 1], ["--stepz"]),
    ],
)
def test_mistakes_are_refused_before_any_work(flags, words):
    call(TUNED, *QUICK, "--data", "not-even-read.txt", *flags).refused(*words)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_two_ranks_report_a_mistake_once():
    spawn(DDP, *QUICK, "--batch-size", 3, ranks=2).refused("--batch-size 4")


def test_01_refuses_to_be_one_of_several_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    call(TUNED, *QUICK).refused("02_opt_multi_gpu_ddp.py")


def test_settings_that_cannot_do_what_they_say_are_pointed_out():
    flags = ["--steps", 1, "--warmup-steps", 5, "--target-loss", 1, "--eval-every", 0]
    out = call(TUNED, *SLIGHT, *flags).ok().out
    assert "longer than the run" in out and "cannot end the run early" in out


def test_a_variable_shows_the_traceback_behind_a_message(monkeypatch):
    monkeypatch.setenv("GPTSPEED_TRACEBACK", "1")
    with pytest.raises(Exception, match="at least 1"):
        call(TUNED, "--steps", 0)


@pytest.mark.slow
@posix_only
def test_a_closed_output_stops_nothing():
    spawn(TUNED, *SLIGHT, "--dry-run", "--out", "run", preexec_fn=lambda: os.close(1)).ok()
    assert saved("run").step == 1


def test_short_texts():
    write_story(words=20)
    size = Path("story.txt").stat().st_size
    call(TUNED, *QUICK, "--data", "story.txt", "--context-length", 128).refused(size, "needs 144")
    call(TUNED, *QUICK, "--data", "story.txt", "--epochs", 2, "--out", "run").ok()
    assert size // 10 < 16 and math.isfinite(read_summary(Path("run"))["val_loss"])


def test_the_warm_up_only_returns_its_decisions_and_the_script_applies_them(monkeypatch):
    one_pass, warm_up, seen = warmup._one_pass, session.warm_up, {}

    def cramped(run, forward, batch, size):
        if size > 1:
            raise RuntimeError("out of memory")
        one_pass(run, forward, batch, size)

    def watched(run, forward):
        planned, weights = run.cfg, copy.deepcopy(run.model.state_dict())
        cfg = warm_up(run, forward)
        torch.testing.assert_close(run.model.state_dict(), weights, rtol=0, atol=0)
        seen["data"] = run.plan.data
        seen["sizes"] = [each.micro_batch_size for each in (planned, run.plan.data, cfg)]
        return cfg

    monkeypatch.setattr(warmup, "_one_pass", cramped)
    monkeypatch.setattr(session, "warm_up", watched)
    call(TUNED, *SLIGHT, "--steps", 1, "--out", "run").ok()
    assert seen["sizes"] == [4, 4, 1]
    assert seen["data"].micro_batch_size == saved("run").cfg.micro_batch_size == 1


def test_a_target_loss_ends_the_run_and_keeps_its_weights():
    call(TUNED, *QUICK, "--steps", 50, "--eval-every", 2, "--target-loss", 5, "--out", "run").ok()
    *earlier, last = losses("run", "val_loss")
    assert last <= 5 < min(earlier)
    assert saved("run").step == len(losses("run")) < 50


WITH_A_BACK_END = """
import os, runpy, sys, torch
sys.path.insert(0, {root!r})
from common.planning import plan, speedups
def back_end(graph, inputs):
    if os.environ.get("RANK", "0") == {failing_rank!r}:
        raise RuntimeError("no such instruction")
    return graph
compile_with = torch.compile
torch.compile = lambda code, **how: compile_with(code, **how | {{"backend": back_end}})
speedups.why_compile_fails = lambda device: ""
plan._should_compile = lambda *args: (True, "on")
runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("script", "ranks"), [(TUNED, 1), (DDP, 2)], ids=["01", "02"])
def test_a_default_compile_that_fails_on_the_real_model_is_given_up(script, ranks):
    flags, spy = [*SLIGHT, "--steps", 2], Path("spy.py")
    where = {"root": str(ROOT), "script": str(script), "failing_rank": str(ranks - 1)}
    spy.write_text(WITH_A_BACK_END.format(**where))
    out = fork(spy, *flags, "--out", "run", ranks=ranks).ok().out
    assert "compile is off, as it failed" in out and not saved("run").cfg.speedups.compile
    call(TUNED, *flags, "--out", "plain").ok()
    assert losses("run") == pytest.approx(losses("plain"), abs=1e-4)
    if ranks == 1:
        fork(spy, *flags, "--compile", ranks=1).refused("--compile failed", "--no-compile")


@pytest.mark.slow
def test_only_training_passes_run_compiled_code(monkeypatch):
    """Even where the raw model itself is compiled, which the audit and evaluation are given."""
    passes, compile_with = [], torch.compile

    def back_end(graph, inputs):
        return lambda *values: passes.append(torch.is_grad_enabled()) or graph(*values)

    Path("idea.py").write_text("def edit(model): model.final_norm.compile(backend='counted')")
    monkeypatch.setattr("common.planning.speedups.why_compile_fails", lambda device: "")
    monkeypatch.setattr(
        torch,
        "compile",
        lambda code, backend="", **_: compile_with(code, backend=back_end) if backend else code,
    )
    flags = ["--steps", 3, "--eval-every", 2, "--sample-tokens", 2, "--edit", "idea.py"]
    call(TUNED, *SLIGHT, *flags, "--compile").ok()
    assert passes == [True] * 4  # the warm-up's, and one a step


def test_the_demo_trains_without_a_network_and_says_on_what(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}/input.txt"
        monkeypatch.setitem(NAMED_TEXTS, "tinyshakespeare", address)
        out = call(TUNED, *SLIGHT, "--data", "demo", "--steps", 2, "--out", "run").ok().out
        assert "Could not download" in out and "in place of Shakespeare" in out
        call(TUNED, *SLIGHT, "--data", "tinyshakespeare").refused("Could not download")
    monkeypatch.setattr("common.text.corpus.download", lambda url: Path(write_story()))
    call(TUNED, *SLIGHT, "--data", "demo", "--steps", 3, "--out", "run", "--resume").ok()
    out = call(TUNED, *SLIGHT, "--data", "demo", "--steps", 2, "--out", "online").ok().out
    assert "in place of" not in out and saved("online").cfg.data == ["tinyshakespeare"]
