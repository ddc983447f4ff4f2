"""No good model is lost: the best weights, divergence, damage, and stops at awkward moments."""

import os
import shlex
import signal
import zipfile
from pathlib import Path

import psutil
import pytest
import torch

from common.formats.checkpoint import load_checkpoint
from common.formats.metrics import read_metrics, read_summary
from common.formats.torch_file import load_torch_file
from common.formats.weights import load_pretrained
from common.model import GPTModel
from common.run.health import Health
from common.support.errors import UserError
from common.text.corpus import builtin_text
from helpers import (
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


def test_a_spike_is_not_divergence_but_a_collapse_is():
    def symptom(values):
        health = Health(vocab_size=50_000)
        for step, loss in enumerate(values):
            health.add({"step": step, "train_loss": loss})
        return health.symptom()

    assert not symptom([3.0] * 30 + [14.0, 9.0, 3.2])
    assert "risen from 3 to 7.5" in symptom([3.0] * 30 + [7.5] * 12)
    assert not symptom([3.0] * 30 + [7.5] * 12 + [3.1] * 5)


def test_collapsed_weights_are_not_saved_from_the_first_step_that_shows_it():
    health = Health(vocab_size=50_000)
    for step, loss in enumerate([3.0] * 30 + [7.5]):
        health.add({"step": step, "train_loss": loss})
    assert health.judge_weights(7.4) and not health.judge_weights(3.3)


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
    hidden, scored = GPTModel.hidden, []

    def interrupted(model, tokens):
        if not model.training and len(tokens) > 1 and len(losses("run")) == 2:
            scored.append(tokens)
            os.kill(os.getpid(), getattr(signal, stop))
        return hidden(model, tokens)

    with monkeypatch.context() as patch:
        patch.setattr(GPTModel, "hidden", interrupted)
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
def test_a_rank_that_tokenises_for_longer_than_the_time_limit_is_waited_for():
    Path("slow.py").write_text(f"""
import os, runpy, sys, time
sys.path.insert(0, {str(DDP.parents[1])!r})
from common.run import design
quick = design.open_dataset
design.open_dataset = lambda *a, **k: time.sleep(8 * int(os.environ["RANK"])) or quick(*a, **k)
runpy.run_path({str(DDP)!r}, run_name="__main__")
""")
    fork(Path("slow.py"), *RUN, "--steps", 1, "--rank-timeout", 6, ranks=2).ok()
    assert saved("run").step == 1
