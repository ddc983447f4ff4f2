"""Defaults for described cards, the memory estimate, and plan.py."""

import json
from pathlib import Path

import numpy as np
import pytest

from bench.live_tensors import LiveTensors
from common.formats.metrics import read_summary
from common.measure.memory import RUNTIME_BYTES
from common.run.runlog import Run
from helpers import BRIEF, DDP, ORIG, SCRIPTS, SLIGHT, TUNED, call, saved

PLAN = SCRIPTS / "plan.py"
GPT2 = ["--tokenizer", "gpt2"]


def tokens_file(count):
    np.random.RandomState(0).randint(50257, size=50_000).astype("<u2").tofile("tokens.bin")
    with Path("tokens.bin").open("r+b") as file:
        file.truncate(2 * count)  # sparse, if it is longer
    return "tokens.bin"


def plan(card, count, *flags):
    words = ["--simulate", card, "--data", tokens_file(count), "--json", *flags]
    return json.loads(call(PLAN, *words).ok().out)


@pytest.mark.slow
@pytest.mark.parametrize("count", [5_000, 340_000, 2_000_000, 30_000_000])
def test_no_gpu_gets_fewer_steps_than_a_cpu_and_every_default_fits(count):
    on_cpu = plan("CPU", count)
    assert (on_cpu["preset"], on_cpu["batch_size"]) == ("tiny", 8)
    for card, ranks in (("T4", 1), ("RTX 3060", 1), ("Apple", 1), ("H100", 6), ("H100", 64)):
        there = plan(card, count, "--ranks", ranks)
        assert there["steps"] >= on_cpu["steps"] and there["batch_size"] % ranks == 0
        assert there["estimated_bytes"] < 0.8 * there["available_bytes"]
        large = "small" if card == "Apple" else "124m"
        assert there["preset"] == {2_000_000: "small", 30_000_000: large}.get(count, "tiny")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 6, 8])
def test_a_long_text_keeps_each_gpu_busy(ranks):
    there = plan("H100", 10**9, "--ranks", ranks)
    assert there["batch_size"] // ranks * there["context_length"] >= 16_384


def test_a_run_is_compiled_only_if_that_should_save_more_than_it_takes():
    minute, hour = (plan("H100", 10**8, "--minutes", minutes) for minutes in (1, 60))
    assert not minute["compile"] and hour["compile"] and minute["cuda_graphs"]
    assert plan("T4", 10**8)["compile"] and not plan("GTX 1080", 10**8, "--steps", 10**6)["compile"]


def test_on_a_short_text_the_modern_recipe_keeps_the_batch_that_it_was_tuned_with():
    short, long = (plan("H100", n, "--recipe", "modern", *GPT2) for n in (400_000, 10**8))
    assert short["batch_size"] == 8 and long["batch_size"] >= 64


def test_a_macs_default_takes_minutes_and_the_largest_size_says_that_it_is():
    for recipe in ("tuned", "modern"):
        assert 0 < max(plan("Apple", 10**8, "--recipe", recipe, *GPT2)["hours"]) < 5 / 60
    notes = plan("H100", 10**9, "--recipe", "modern", "--minutes", 600, *GPT2)["notes"]
    assert any("largest size" in note for note in notes)


def test_a_gpus_larger_batch_does_not_make_fine_tuning_longer(gpt2_tokenizer):
    call(TUNED, *BRIEF, "--emb-dim", 8, "--context-length", 256, "--dry-run", "--out", "base").ok()
    there = plan("T4", 465_000, "--init-from", "base")
    assert there["batch_size"] > 4 and there["tokens"] / (0.9 * 465_000) == pytest.approx(3, 0.01)


@pytest.mark.parametrize("card", ["RTX 4090", "L4", "RTX 3060"])
def test_a_compiled_run_keeps_the_chunked_loss(card):
    there = plan(card, 10**8, "--compile")
    assert there["compile"] and there["chunked_loss"] and there["micro_batch_size"] >= 4


@pytest.mark.slow
def test_a_size_that_was_asked_for_is_tried_unless_it_is_hopeless():
    flags = ["--preset", "124m", "--batch-size", 32]
    doubtful = plan("RTX 3060", 10**8, *flags, "--micro-batch-size", 32, "--no-compile")
    assert not doubtful["fits"] and "Trying it all the same" in doubtful["notes"][0]
    words = ["--simulate", "T4", "--data", "not-even-read.txt", "--preset", "1558m"]
    call(PLAN, *words, "--ranks", 2).refused("03_opt_multi_gpu_fsdp.py on 8 ranks")
    assert plan("T4", 10**8, "--preset", "1558m", "--ranks", 8, "--fsdp")["fits"]


def test_a_described_card_gets_a_range_and_names_its_assumption():
    flags = ["--preset", "124m", "--steps", 1000, "--batch-size", 64]
    there = plan("A100", 10**8, *flags)
    flops = 1000 * 64 * 1024 * 854e6
    assert there["hours"] == pytest.approx(
        [flops / 312e12 / 3600 / m for m in (0.45, 0.2)], rel=0.01
    )
    text = (
        call(PLAN, "--simulate", "A100", "--memory-gb", 80, "--data", "tokens.bin", *flags).ok().out
    )
    assert all(words in text for words in ("MFU of 20% to 45%", "not measured", "of 80.00 GB"))


@pytest.mark.every_cpu
def test_the_plan_for_this_machine_is_what_01_then_does(monkeypatch):
    monkeypatch.setattr("common.commands.forecast.TRIAL_SECONDS", 0.05)
    flags = [*SLIGHT, "--precision", "auto", "--epochs", 0.001, "--out", "run"]
    planned = json.loads(call(PLAN, *flags, "--json").ok().out)
    assert "timed here" in planned["hours_basis"] and not Path("run").exists()
    call(TUNED, *flags).ok()
    done = vars(saved("run").cfg) | vars(saved("run").cfg.speedups) | read_summary(Path("run"))
    shared = planned.keys() & done.keys() - {"precision"}
    assert len(shared) > 15 and all(planned[name] == done[name] for name in shared)
    assert 0.3 < sum(f.stat().st_size for f in Path("run").glob("*.pt")) / planned["disk_bytes"] < 1


LONG = ["--tokenizer", "bytes", "--context-length", 256, "--n-layers", 3]
WIDE = ["--tokenizer", "bytes", "--context-length", 8, "--emb-dim", 256, "--n-layers", 3]
WORDS = ["--context-length", 128, "--emb-dim", 32, "--n-layers", 1]  # GPT-2's vocabulary


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        [ORIG, *LONG],
        [ORIG, *WIDE],
        [TUNED, *LONG],
        [TUNED, *LONG, "--dropout", 0.1],
        [TUNED, *LONG, "--dropout", 0.1, "--no-fast-dropout"],
        [TUNED, *LONG, "--no-fused-attention", "--no-recompute-gelu"],
        [TUNED, *LONG, "--activation-checkpointing"],
        [TUNED, *LONG, "--arch", "qwen3", "--dropout", 0.1],
        [TUNED, *WIDE, "--optimizer", "muon"],
        [TUNED, *WORDS],
        [TUNED, *WORDS, "--no-chunked-loss", "--tie-head"],
        [DDP, *WIDE, "--micro-batch-size", 1],
        [DDP, *WORDS, "--context-length", 8, "--micro-batch-size", 1],
    ],
    ids=lambda words: " ".join(map(str, [words[0].stem[:2], *words[1:]])),
)
def test_the_estimate_is_within_15_percent_of_the_live_tensors(words, monkeypatch):
    peaks, end_step = [], Run.end_step

    def measuring(run, *values):
        peaks.append(live.peak)
        end_step(run, *values)
        live.peak = 0

    monkeypatch.setattr(Run, "end_step", measuring)
    flags = [
        *BRIEF,
        "--batch-size",
        4,
        "--steps",
        2,
        "--eval-every",
        0,
        "--no-save",
        "--out",
        "run",
    ]
    with LiveTensors() as live:
        call(words[0], *flags, *words[1:]).ok()
    estimate = read_summary(Path("run"))["estimated_bytes"] - RUNTIME_BYTES
    assert estimate / peaks[1] == pytest.approx(1, abs=0.15)
