"""Checkpoints, stopping, faults and several machines."""

import shlex
import shutil
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
import torch

import processors
from common.formats.metrics import read_metrics, read_summary
from common.model import GPTModel
from forked import Forked
from helpers import (
    BRIEF,
    DDP,
    ORIG,
    QUICK,
    ROOT,
    SCRIPTS,
    SLIGHT,
    TUNED,
    assert_same_run,
    call,
    command,
    crash_after,
    faulty_run,
    finish,
    fork,
    losses,
    posix_only,
    saved,
    spawn,
    start,
    wait_for_step,
    write_story,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "extra"),
    [
        (ORIG, []),
        (TUNED, ["--micro-batch-size", 2]),
        (TUNED, ["--precision", "fp16", "--context-length", 8]),
        (TUNED, ["--optimizer", "muon"]),
        (TUNED, ["--precision", "fp8", "--micro-batch-size", 2]),
    ],
    ids=["00", "accumulation", "fp16", "muon", "fp8"],
)
def test_resume_is_bit_identical(script, extra):
    flags = [*QUICK, *extra, "--data", write_story(words=40), "--dropout", 0.1, "--steps", 7]
    flags += ["--save-every", 3, "--eval-every", 2, "--resume"]
    call(script, *flags, "--out", "unbroken").ok()
    crash_after(5, script, *flags, "--out", "run")
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "tok')
    assert "Resuming after step 3" in call(script, *flags, "--out", "run").ok().out
    assert_same_run("run", "unbroken")
    assert saved("run").scaler == saved("unbroken").scaler


@pytest.mark.slow
@pytest.mark.every_cpu
def test_a_finished_run_is_kept_and_can_be_extended():
    flags = [*QUICK, "--steps", 2, "--out", "run"]
    call(TUNED, *flags).ok()
    shutil.copytree("run", "copy")
    call(TUNED, *flags).refused("already holds a run", "--resume")
    call(TUNED, *flags, "--resume").ok()
    assert_same_run("run", "copy")
    assert read_summary(Path("run")) == read_summary(Path("copy"))
    call(TUNED, "--device", "cpu", "--out", "run", "--resume", "--steps", 4).ok()
    assert losses("run")[:2] == losses("copy") and read_summary(Path("run"))["steps"] == 4


@pytest.mark.slow
@pytest.mark.every_cpu
def test_a_dry_run_leaves_only_its_flags_to_the_run_that_follows_it():
    flags = [*QUICK, "--data", write_story(words=40)]
    call(TUNED, *flags, "--out", "unbroken").ok()
    call(TUNED, *flags, "--out", "run", "--dry-run").ok()
    assert "only a dry run" in call(TUNED, "--device", "cpu", "--out", "run", "--resume").ok().out
    assert_same_run("run", "unbroken")


@pytest.mark.slow
@pytest.mark.every_cpu
def test_a_run_that_never_saved_starts_again_with_its_own_settings():
    flags = [*QUICK, "--data", write_story(), "--steps", 4, "--lr", 0.004, "--dropout", 0.1]
    call(TUNED, *flags, "--out", "unbroken").ok()
    crash_after(2, TUNED, *flags, "--out", "run")
    assert "no checkpoint" in call(TUNED, "--device", "cpu", "--out", "run", "--resume").ok().out
    assert_same_run("run", "unbroken")


@pytest.mark.every_cpu
@pytest.mark.parametrize("asked", ["fp32", "fp16", "auto"])
def test_a_resume_keeps_its_precision_unless_it_is_told_otherwise(asked, processor):
    best = "bf16" if processor.bf16 else "fp32"
    flags = ["--precision", asked, "--no-fused-optimizer", "--steps", 1, "--out", "run"]
    call(TUNED, *SLIGHT, *flags).ok()
    for steps in (2, 3):
        call(TUNED, "--device", "cpu", "--out", "run", "--resume", "--steps", steps).ok()
        assert saved("run").cfg.precision == (best if asked == "auto" else asked)
        assert not saved("run").cfg.speedups.fused_optimizer
    call(
        TUNED, "--device", "cpu", "--out", "run", "--resume", "--steps", 4, *flags[:1], "auto"
    ).ok()
    assert saved("run").cfg.precision == best


@pytest.mark.parametrize(("first", "then"), [("plain", "bf16"), ("bf16", "plain")])
def test_on_another_cpu_a_resume_keeps_what_is_native_there(first, then, monkeypatch):
    processors.describe(first, monkeypatch)
    call(TUNED, *SLIGHT, "--precision", "auto", "--steps", 1, "--out", "run").ok()
    processors.describe(then, monkeypatch)
    call(TUNED, "--device", "cpu", "--out", "run", "--resume", "--steps", 2).ok()
    assert read_summary(Path("run"))["precision"]["name"] == "fp32"


def test_the_target_loss_is_remembered():
    flags = [*QUICK, "--steps", 50, "--eval-every", 2, "--save-every", 1, "--target-loss", 4.5]
    crash_after(1, TUNED, *flags, "--out", "run")
    call(TUNED, *BRIEF, "--out", "run", "--resume").ok()
    assert 2 < saved("run").step < 50


def test_01_continues_a_run_of_00():
    flags = [*QUICK, "--steps", 6, "--save-every", 3, "--dropout", 0, "--resume"]
    call(ORIG, *flags, "--out", "unbroken").ok()
    crash_after(3, ORIG, *flags, "--out", "run")
    call(TUNED, *flags, "--out", "run").ok()
    assert losses("run") == pytest.approx(losses("unbroken"), abs=1e-4)


def test_changes_are_refused_by_name():
    flags = [*QUICK, "--data", write_story(), "--steps", 2, "--out", "run", "--resume"]
    call(TUNED, *flags).ok()
    before = {path: path.read_bytes() for path in Path("run").glob("[!.]*")}
    call(TUNED, *flags, "--preset", "small").refused("--preset was tiny and is now small")
    call(TUNED, *flags, "--context-length", 8, "--seed", 1).refused("--context-length", "--seed")
    call(TUNED, *flags, "--tokenizer", "gpt2").refused("--tokenizer was bytes")
    call(TUNED, *flags, "--steps", 1).refused("already at step 2")
    call(ORIG, *flags).refused("01_opt_single_gpu.py")
    write_story(seed=1)
    call(TUNED, *flags).refused("data has changed")
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize("damage", ["truncated", "one bit", "empty", "future"])
def test_a_bad_checkpoint_is_named_and_left(damage):
    flags = [*QUICK, "--steps", 1, "--out", "run", "--resume"]
    call(TUNED, *flags).ok()
    path = Path("run/checkpoint.pt")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    if damage == "future":
        torch.save(torch.load(path, weights_only=True) | {"format_version": 99}, path)
    else:
        path.write_bytes({"truncated": data[:9999], "one bit": data, "empty": b""}[damage])
    before = path.read_bytes()
    call(TUNED, *flags).refused("checkpoint.pt", "Upgrade" if damage == "future" else "damaged")
    assert path.read_bytes() == before


def test_a_run_folder_of_format_1_still_resumes():
    shutil.copytree(ROOT / "tests" / "formats" / "v1", "v1")
    flags = ["--device", "cpu", "--precision", "fp32", "--data", write_story(), "--resume"]
    call(TUNED, *flags, "--out", "v1/run", "--steps", 4).ok()
    assert losses("v1/run") == pytest.approx(losses("v1/unbroken"), abs=1e-4)
    assert saved("v1/run").cfg.reader == 1


def test_a_run_of_format_1_on_a_raw_csv_keeps_the_tokens_that_it_had():
    shutil.copytree(ROOT / "tests" / "formats" / "v1" / "csv", "v1")
    flags = ["--device", "cpu", "--precision", "fp32", "--data", "v1/log.csv", "--resume"]
    for steps in (3, 4):  # the second time, from a checkpoint of today's format
        call(TUNED, *flags, "--out", "v1/run", "--steps", steps).ok()
    assert losses("v1/run") == pytest.approx(losses("v1/unbroken"), abs=1e-4)


@pytest.mark.parametrize("run", ["run", "sharded"])
def test_a_run_folder_of_format_2_still_resumes(run):
    shutil.copytree(ROOT / "tests" / "formats" / "v2", "v2")
    flags = ["--device", "cpu", "--precision", "fp32", "--data", write_story(), "--resume"]
    call(TUNED, *flags, "--out", f"v2/{run}", "--steps", 4).ok()
    assert losses(f"v2/{run}") == pytest.approx(losses("v2/unbroken"), abs=1e-4)


def test_an_edited_checkpoint_of_format_3_still_resumes():
    """Its fingerprints were taken in another way, so its edits are compared by name."""
    shutil.copytree(ROOT / "tests" / "formats" / "v3", "v3")
    flags = ["--device", "cpu", "--data", write_story(), "--edit", "v3/idea.py", "--resume"]
    call(SCRIPTS / "sample.py", "--model", "v3/run").refused("missing", "edit(model)")
    call(TUNED, *flags, "--out", "v3/run", "--steps", 4).ok()
    assert losses("v3/run") == pytest.approx(losses("v3/unbroken"), abs=1e-4)


def test_a_non_finite_loss_stops_the_run_and_spares_the_checkpoint():
    flags = [*QUICK, "--save-every", 1, "--out", "run", "--resume"]
    call(TUNED, *flags, "--steps", 2).ok()
    good = Path("run/checkpoint.pt").read_bytes()
    call(TUNED, *flags, "--steps", 9, "--lr", 1e30).refused("not finite after step 3", "--lr")
    call(TUNED, *flags, "--steps", 9, "--lr", 1e30, "--save-every", 0).refused("at step 4")
    assert Path("run/checkpoint.pt").read_bytes() == good


def test_the_weights_are_saved_before_the_last_evaluation(monkeypatch):
    monkeypatch.setattr("common.run.evaluation.evaluate", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        call(TUNED, *QUICK, "--steps", 2, "--eval-every", 0, "--out", "run")
    assert saved("run").step == 2


def test_by_default_the_clock_decides_when_to_save(monkeypatch):
    monkeypatch.setattr("common.run.runlog.SAVE_SECONDS", 0)
    crash_after(2, TUNED, *QUICK, "--out", "run")
    assert saved("run").step == 2


def test_running_out_of_memory_names_a_micro_batch_size(monkeypatch):
    monkeypatch.setattr(GPTModel, "hidden", lambda *args: torch.empty(2**58))
    call(TUNED, *QUICK).refused("Out of memory", "--micro-batch-size 2")


@pytest.mark.slow
@posix_only
def test_a_failed_write_keeps_the_last_checkpoint():
    import resource

    flags = [*QUICK, "--out", "run", "--resume"]
    call(TUNED, *flags, "--steps", 1).ok()

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    spawn(TUNED, *flags, "--steps", 2, preexec_fn=no_room).refused("Could not write", "space")
    assert saved("run").step == 1 and not list(Path("run").glob("*.partial"))


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize(("ranks", "stop"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_saves_and_prints_the_command_that_resumes(ranks, stop):
    script = DDP if ranks > 1 else TUNED
    flags = [*QUICK, "--batch-size", 6, "--micro-batch-size", 1, "--steps", 24, "--dropout", 0.1]
    unbroken = [script, *flags, "--out", "unbroken"]
    (fork(*unbroken, ranks=ranks) if ranks > 1 else call(*unbroken)).ok()
    process = start([*command(script, ranks), *flags, "--out", "my run"])
    wait_for_step("my run", 2, process)
    process.send_signal(stop)
    result = finish(process)
    assert result.code != 0 and 2 <= saved("my run").step == len(losses("my run")) < 24
    finish(start(shlex.split(result.out.partition("To continue:\n")[2]))).ok()
    assert_same_run("my run", "unbroken")


@pytest.mark.slow
@posix_only
def test_ctrl_c_saves_although_it_also_ended_the_pipe():
    process = start([*command(TUNED), *QUICK, "--steps", 9999, "--eval-every", 1, "--out", "run"])
    wait_for_step("run", 1, process)
    process.stdout.close()
    process.stderr.close()
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 130 and saved("run").step == len(losses("run"))


@pytest.mark.slow
@posix_only
def test_a_live_folder_is_not_shared_and_a_second_ctrl_c_stops_at_once():
    flags = [*QUICK, "--batch-size", 128, "--steps", 9999, "--out", "run", "--resume"]
    process = start([*command(TUNED), *flags])
    wait_for_step("run", 1, process)
    call(TUNED, *flags).refused("in use")
    process.send_signal(signal.SIGINT)
    while "second Ctrl-C" not in process.stderr.readline():
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert finish(process).code == -signal.SIGINT


@pytest.mark.slow
def test_another_number_of_ranks_continues_on_the_same_data():
    flags = [*QUICK, "--steps", 6, "--save-every", 3, "--optimizer", "muon", "--resume"]
    call(TUNED, *flags, "--out", "unbroken").ok()
    crash_after(4, TUNED, *flags, "--out", "run")
    fork(DDP, *flags, "--out", "run", ranks=2).ok()
    assert losses("run") == pytest.approx(losses("unbroken"), abs=1e-4)


def two_nodes(flags, folders=(".", "."), restarts=0):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        launch = [
            "--nnodes",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            probe.getsockname()[1],
        ]
    launch += ["--max-restarts", restarts]
    if sys.platform == "linux":  # torchrun then forks its ranks, which need not import torch
        launch += ["--run-path", "--start-method", "fork"]
    torchrun = ["-m", "torch.distributed.run", *launch]
    return [
        Forked([*torchrun, "--node-rank", node, DDP, *QUICK, *flags], cwd=folder)
        for node, folder in enumerate(folders)
    ]


@pytest.mark.slow
def test_two_launchers_give_the_losses_of_one_process():
    flags = ["--steps", 5, "--micro-batch-size", 1]
    call(TUNED, *QUICK, *flags, "--out", "one").ok()
    first, second = (finish(node).ok() for node in two_nodes([*flags, "--out", "two"]))
    assert losses("two") == pytest.approx(losses("one"), abs=1e-4)
    assert "Compute dtype" in first.out and not second.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "words"), [(0, "--out must be on a disk"), (1, "differ in: data")]
)
def test_machines_that_do_not_share_a_disk_say_so(seed, words):
    for folder, story in (("a", 0), ("b", seed)):
        Path(folder).mkdir()
        write_story(f"{folder}/story.txt", seed=story)
    for node in two_nodes(["--data", "story.txt", "--out", "run"], "ab"):
        finish(node).refused(words)


@pytest.mark.slow
@posix_only
def test_a_dead_rank_ends_the_others_with_a_message():
    first, second = two_nodes(["--steps", 9999, "--save-every", 2, "--out", "run"])
    wait_for_step("run", 3, first)
    psutil.Process(second.pid).children()[0].kill()
    finish(second)
    finish(first).refused("Lost contact", "--resume")
    assert saved("run").step >= 2


@pytest.mark.slow
@posix_only
def test_torchrun_restarts_a_killed_worker_and_nothing_is_lost():
    flags = [*SLIGHT, "--steps", 40, "--save-every", 2, "--dropout", 0.1, "--resume"]
    fork(DDP, *flags, "--out", "unbroken", ranks=2).ok()
    launch = [*command(DDP, 2)[:-1], "--max-restarts", 1]
    for out in ("nodes", "run"):
        if out == "nodes":
            launchers = two_nodes([*flags, "--out", out], restarts=1)
        else:
            launchers = [start([*launch, DDP, *flags, "--out", out])]
        wait_for_step(out, 3, launchers[0])
        psutil.Process(launchers[-1].pid).children()[-1].kill()
        assert "Resuming after step" in "".join(finish(each).ok().out for each in launchers)
        assert_same_run(out, "unbroken")
    assert [line["step"] for line in read_metrics(Path("run")) if "tokens" in line] == [
        *range(1, 41)
    ]


@pytest.mark.slow
@posix_only
def test_a_short_fault_run():
    result = faulty_run(kills=1, ranks=1)
    assert result["kills"] >= 1 and result["same_weights"] and result["same_metrics"]
