"""00 and 01, whole, on a device that is not the CPU. stand_in.py says what that can prove."""

import json
from pathlib import Path

import pytest

from common.formats.metrics import read_summary
from common.measure.memory import RUNTIME_BYTES
from helpers import (
    ORIG,
    ROOT,
    SCRIPTS,
    SLIGHT,
    TUNED,
    call,
    losses,
    on_stand_in,
    saved,
    write_story,
)

pytestmark = pytest.mark.slow
THERE = [*SLIGHT, "--device", "auto", "--precision", "auto", "--micro-batch-size", 2]


def test_training_resuming_and_sampling_follow_the_cpu():
    flags = ["--data", write_story(), "--dropout", 0, "--eval-every", 2, "--sample-tokens", 3]
    commands = []
    for script, extra in ((ORIG, []), (TUNED, ["--recipe", "book"])):
        call(script, *SLIGHT, *flags, *extra, "--steps", 4, "--out", f"cpu-{script.stem}").ok()
        run = [script, *THERE, *flags, *extra, "--out", script.stem, "--resume"]
        commands += [[*run, "--steps", 2], [*run, "--steps", 4]]
    commands += [[TUNED, *THERE, "--recipe", "modern", "--precision", "fp8", "--dry-run"]]
    commands += [[SCRIPTS / "sample.py", "--model", TUNED.stem, "--max-new-tokens", 3]]
    commands += [[SCRIPTS / "evaluate.py", "--model", TUNED.stem, "--data", "story.txt"]]
    result = on_stand_in("RTX 4090", *commands).ok()
    assert result.out.count("Resuming after step 2") == 2 and "on standin" in result.err
    assert "100.0% bf16" in result.out and "fused-attention" in result.out
    assert losses(ORIG.stem) == pytest.approx(losses(f"cpu-{ORIG.stem}"), abs=1e-4)
    assert losses(TUNED.stem) == pytest.approx(losses(f"cpu-{TUNED.stem}"), abs=0.02)


def test_an_ordinary_step_never_waits_for_the_device():
    flags = [TUNED, *THERE, "--n-layers", 1, "--steps", 15, "--eval-every", 0, "--tensorboard"]
    flags += ["--batch-size", 2, "--micro-batch-size", 1]
    muon = [*flags, "--optimizer", "muon"]
    out = on_stand_in("T4", flags, muon, [*muon, "--arch", "qwen3", "--precision", "bf16"]).ok().out
    assert out.count("100.0% fp16") == 2
    waits = json.loads(Path("waits.json").read_text())
    waited_in = [step for step in range(1, 16) if waits[str(step)]]
    assert waited_in == [1, 3, 6, 9, 12, 15]  # the first, and each fifth of the run, read the log


def test_the_stand_in_refuses_what_a_gpu_would():
    Path("wrong.py").write_text("""
import pytest, torch
there = torch.ones(2).to("standin")
with pytest.raises(RuntimeError, match="two devices"):
    there + torch.ones(2)
with pytest.raises(TypeError, match="float64"):
    there.double()
there.sum().item()
""")
    on_stand_in("T4", ["wrong.py"]).ok()
    assert json.loads(Path("waits.json").read_text()) == {"null": 2}


def test_real_text_needs_no_flag_but_data():
    flags = ["--data", write_story(words=140), "--sample-tokens", 1]
    result = on_stand_in(
        "RTX 4090",
        [ORIG, *flags, "--out", "00"],
        [TUNED, *flags, "--precision", "tf32", "--out", "01"],
    )
    out = result.ok().out
    book, tuned = saved("00").cfg, saved("01").cfg
    assert (book.preset, book.batch_size, book.steps) == (
        tuned.preset,
        tuned.batch_size,
        tuned.steps,
    )
    assert tuned.speedups.fused_attention and tuned.speedups.pin_memory
    assert "cuda-graphs is off, as recording a pass failed" in out  # the stand-in has none
    assert not tuned.speedups.cuda_graphs


def test_a_device_without_fused_attention_is_not_said_to_have_it():
    assert "fused-attention" not in on_stand_in("Apple", [TUNED, *THERE, "--dry-run"]).ok().out


def test_a_default_micro_batch_that_runs_out_of_memory_is_halved():
    flags = [TUNED, *THERE[:-2], "--batch-size", 8, "--steps", 2]
    timed = [*flags[:-2], "--minutes", 0.001]
    old = [ROOT / "tests" / "released" / "0.4" / TUNED.name, *flags[1:], "--out", "old"]
    commands = [*flags, "--out", "run"], timed, old, [*flags, "--micro-batch-size", 4]
    result = on_stand_in("RTX 3060", *commands, env={"STAND_IN_SEQUENCES": "3"})
    assert result.out.count("8 sequences a pass ran out of memory: using 2") == 3
    assert saved("run").cfg.micro_batch_size == saved("old").cfg.micro_batch_size == 2
    assert losses("old") == losses("run")
    result.refused("Out of memory", "--micro-batch-size 2")  # one that was asked for is kept to


def test_the_estimate_of_a_gpus_memory_is_within_15_percent():
    flags = [*THERE[:-2], "--batch-size", 8, "--context-length", 128, "--steps", 3, "--no-save"]
    flags += ["--emb-dim", 64, "--n-heads", 4, "--eval-every", 0]
    cases = {
        "00": [ORIG, "--dropout", 0],
        "01": [TUNED],
        "plain": [TUNED, "--no-chunked-loss", "--no-fused-attention"],
        "qwen3": [TUNED, "--arch", "qwen3", "--optimizer", "muon", "--micro-batch-size", 4],
    }
    on_stand_in("A100", *([s, *flags, *own, "--out", n] for n, (s, *own) in cases.items())).ok()
    summaries = {name: read_summary(Path(name)) for name in cases}
    ratios = {
        n: (s["estimated_bytes"] - RUNTIME_BYTES) / s["peak_memory_bytes"]
        for n, s in summaries.items()
    }
    assert ratios == pytest.approx(dict.fromkeys(cases, 1), abs=0.15)
