"""experiment.py, from its flags to its verdict."""

import json
import math
import os
import signal
import time
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest

import gptspeed
from common.commands import experiment, many_runs
from common.formats.metrics import read_summary
from helpers import (
    SCRIPTS,
    SLIGHT,
    TUNED,
    call,
    command,
    finish,
    losses,
    posix_only,
    start,
    wait_for_step,
    write_story,
)

pytestmark = pytest.mark.slow
EXPERIMENT = SCRIPTS / "experiment.py"
LEAK = "def edit(model):\n    model.tok_emb.register_forward_hook(lambda m, x, y: y.roll(-1, 1))\n"


@pytest.fixture
def flags():
    return [*SLIGHT, "--n-layers", 1, "--data", write_story(), "--steps", 6, "--out", "out"]


def arms():
    return json.loads(Path("out/experiment.json").read_text())["arms"]


def test_arms_are_judged_and_no_finished_run_is_repeated(flags, started):
    Path("idea.py").write_text(LEAK)
    flags += ["--try", "--lr 1e-5", "--try", "--edit idea.py", "--try", "--lr 1e30", "--seeds", 3]
    flags += ["--try", "--no-fused-optimizer", "--rates", 0.01, "--json", "result.json"]
    out = call(EXPERIMENT, *flags).ok().out
    assert out.startswith("15 runs") and len(started) == 15 and Path("out/experiment.png").exists()
    base, slow, cheat, wild, same = first = json.loads(Path("result.json").read_text())["arms"]
    assert [arm["verdict"] for arm in (slow, cheat, wild)] == ["worse", "invalid", "worse"]
    assert slow["difference"] == pytest.approx(fmean(slow["losses"]) - fmean(base["losses"]))
    assert 0 < slow["low"] < slow["high"] and cheat["difference"] is None
    assert wild["losses"] == [None] * 3 and same["losses"] == pytest.approx(base["losses"], 1e-4)
    assert [read_summary(Path(run))["settings"]["seed"] for run in slow["runs"]] == [1, 2, 3]

    call(EXPERIMENT, *flags).ok()
    assert len(started) == 15 and arms() == first
    Path("idea.py").write_text("def edit(model): pass")
    assert "same loss on both sides" in call(EXPERIMENT, *flags).ok().out
    assert len(started) == 18


def test_one_half_chooses_the_rate_and_the_other_gives_the_verdict(flags, started, monkeypatch):
    """The halves disagree here: the first is best at a rate of 0.08 or 0.005, the second at 0."""

    def train_all(runs, slots):
        for folder, own in runs.items():
            folder.mkdir(parents=True, exist_ok=True)
            best = 0.005 if "clip" in own else 0.08
            halves = [abs(math.log(own["lr"] / best)), own["lr"] + own["seed"]]
            sizes = dict.fromkeys(("parameters", "steps", "train_seconds", "peak_memory_bytes"), 1)
            (folder / "summary.json").write_text(json.dumps({"halves": halves} | sizes))

    monkeypatch.setattr(experiment, "train_all", train_all)
    monkeypatch.setattr(experiment, "plot_experiment", lambda *args: None)
    call(EXPERIMENT, *flags, "--lr", 0.01, "--try", "--clip 0", "--seeds", 2).ok()
    base, other = arms()
    assert (base["lr"], base["rates"]) == (0.08, [0.005, 0.01, 0.02, 0.04, 0.08, 0.16])
    assert (other["lr"], other["rates"]) == (0.005, [0.0025, 0.005, 0.01, 0.02])
    assert base["losses"] == [1.08, 2.08] and other["difference"] == pytest.approx(-0.075)
    assert "still at the edge" in call(EXPERIMENT, *flags, "--lr", 1e-6, "--try", "--clip 0").out


def test_the_halves_are_those_of_the_validation_text(flags):
    text = Path(write_story("other.txt", seed=1)).read_text()[:401]
    Path("other.txt").write_text(text)
    call(TUNED, *flags, "--val-data", "other.txt", "--eval-tokens", 0, "--score-halves").ok()
    model = gptspeed.load("out", device="cpu", precision="fp32")
    expected = [model.evaluate(text=part).bits_per_byte for part in (text[:201], text[200:])]
    assert read_summary(Path("out"))["halves"] == pytest.approx(expected, abs=1e-5)


def test_python_runs_the_same_experiment(started):
    size = {"tokenizer": "bytes", "context_length": 16, "n_layers": 1, "emb_dim": 32}
    text, how = Path(write_story()).read_text(), {"device": "cpu", "out": "out", "no_save": True}
    result = gptspeed.experiment(
        "--tie-head", text=text, steps=2, seeds=1, rates=0.01, **size, **how
    )
    base, tied = result["arms"]
    assert result["arms"] == arms() and base["parameters"] - tied["parameters"] == 257 * 32
    with pytest.raises(gptspeed.UserError, match="in a file"):
        gptspeed.experiment(lambda model: None)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ([], ["--try"]),
        (["--try", "--nonsense"], ["In --try", "--nonsense"]),
        (["--try", "--edit 'idea.py"], ["In --try", "quotation"]),
        (["--try", "--edit nowhere.py"], ["no such file"]),
        (["--try", "--seed 5"], ["--seed must be the same"]),
        (["--try", "--max-tokens 500"], ["--val-data"]),
        (["--try", "--lora 4"], ["--init-from"]),
        (["--try", "--n-heads 5"], ["does not divide"]),
        (["--try", "--clip 0", "--json", "nowhere/a.json"], ["--json"]),
    ],
)
def test_a_mistake_is_refused_before_any_run(flags, started, more, words):
    call(EXPERIMENT, *flags, *more).refused(*words)
    assert not started


def test_an_edit_that_crashes_stops_the_experiment(flags, started):
    Path("idea.py").write_text("def change(model): pass")
    call(EXPERIMENT, *flags, "--try", "--edit idea.py").refused("def edit(model)", "output.txt")


def test_each_gpu_gets_a_run_and_each_core_too_unless_time_counts(monkeypatch):
    plan = {"minutes": None, "estimated_bytes": 10**6, "available_bytes": 10**9}
    monkeypatch.setattr("torch.get_num_threads", lambda: 4)
    assert many_runs.share_machine("cpu", [plan]) == [({}, {"OMP_NUM_THREADS": "1"})] * 4
    large = plan | {"available_bytes": 3 * 10**6}
    assert many_runs.share_machine("cpu", [large]) == [({}, {"OMP_NUM_THREADS": "2"})] * 2
    assert many_runs.share_machine("cpu", [plan | {"minutes": 1}]) == [({}, {})]
    monkeypatch.setattr(many_runs, "select_device", lambda _: (SimpleNamespace(type="cuda"), ""))
    monkeypatch.setattr("torch.accelerator.device_count", lambda: 2)
    devices = [own["device"] for own, _ in many_runs.share_machine("auto", [plan])]
    assert devices == ["cuda:0", "cuda:1"]


@posix_only
@pytest.mark.release
def test_a_stopped_experiment_resumes_its_runs_in_real_processes(flags):
    words = [*command(EXPERIMENT), *flags, "--steps", 400, "--seeds", 1, "--rates", 0.01]
    words += ["--try", "--eval-every 0"]
    process = start(words, {"OMP_NUM_THREADS": "2"})
    while not (logs := list(Path().glob("out/the-baseline-*/*/metrics.jsonl"))):
        assert process.poll() is None, finish(process)
        time.sleep(0.05)
    wait_for_step(logs[0].parent, 2, process)
    os.kill(process.pid, signal.SIGTERM)
    assert "goes on from here" in finish(process).out
    finish(start(words, {"OMP_NUM_THREADS": "2"})).ok()
    base, other = (Path(arm["runs"][0]) for arm in arms())
    assert "Resuming after" in (base / "output.txt").read_text() and losses(base) == losses(other)
