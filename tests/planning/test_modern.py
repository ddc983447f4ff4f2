"""Qwen3, the learnt tokenizer, --minutes and --recipe modern."""

import json
import math
import random
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from common.commands.inference import open_model
from common.data import TrainingData
from common.distributed import World
from common.flags.options import Options
from common.flags.parser import parse_options
from common.formats.metrics import read_summary
from common.formats.weights import load_pretrained
from common.kernels.onednn import onednn_available
from common.measure.audit import audit_step
from common.measure.cards import find_card
from common.measure.flops import count_parameters, flops_per_token
from common.measure.kernel_timing import remembered
from common.planning import modern
from common.planning.plan import design_run
from common.planning.timing import Machine
from common.precision import choose_precision
from common.run.runlog import Run
from common.text.corpus import builtin_text
from common.text.dataset import Corpus, Dataset
from helpers import (
    BRIEF,
    CPU,
    QWEN,
    ROOT,
    SCRIPTS,
    SLIGHT,
    TUNED,
    assert_same_run,
    call,
    crash_after,
    losses,
    on_cpu,
    random_weights,
    saved,
    sped_up,
)

CONVERT, SAMPLE = SCRIPTS / "convert.py", SCRIPTS / "sample.py"
MIXED = "Hello, wörld! 第3天 नमस्ते it's\n\n  1234 x"


def write_text(size=6000):
    Path("text.txt").write_bytes((MIXED * 9 + builtin_text()[:size]).encode())
    return "text.txt"


def estimate_steps_at(seconds, monkeypatch):
    monkeypatch.setattr("common.run.warmup.seconds_per_call", lambda *args: seconds)
    monkeypatch.setattr("common.run.warmup.seconds_per_update", lambda *args: 0)


def test_the_counts_of_qwen3s_parameters_and_flops():
    model, tokens = sped_up(QWEN, random_weights(QWEN)), torch.randint(257, (2, 16))
    assert count_parameters(QWEN) == sum(p.numel() for p in model.parameters())
    assert audit_step(model, tokens, tokens, on_cpu("fp32")).flops.total() == 32 * flops_per_token(
        QWEN, 16
    )


@pytest.mark.slow
@pytest.mark.parametrize("tie", ["--tie-head", "--no-tie-head"])
def test_a_modern_run_is_a_stock_qwen3_there_and_back(tie):
    from transformers import AutoTokenizer, Qwen3ForCausalLM

    flags = ["--recipe", "modern", "--data", write_text(), "--steps", 8, tie, "--out", "run"]
    call(TUNED, *BRIEF, *flags).ok()
    call(CONVERT, "--model", "run", "--to", "hf", "--out", "hf").ok()
    theirs, (ours, tokenizer) = (
        Qwen3ForCausalLM.from_pretrained("hf"),
        open_model("run", on_cpu("fp32"), CPU),
    )
    ids = AutoTokenizer.from_pretrained("hf")(MIXED, return_tensors="pt").input_ids
    assert ids[0].tolist() == tokenizer.encode(MIXED).tolist() and tokenizer.vocab_size > 300
    torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-4, rtol=0)
    theirs.save_pretrained("hf")
    torch.testing.assert_close(open_model("hf", on_cpu("fp32"), CPU)[0](ids), ours(ids))
    call(CONVERT, "--model", "run", "--to", "book", "--out", "x.pth").refused("Qwen3")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not on the PATH")
@pytest.mark.parametrize(
    "flags",
    [
        ["--recipe", "modern"],
        ["--vocab-size", 400, "--emb-dim", 64],
        ["--tokenizer", "bytes", "--tie-head", "--emb-dim", 64],
    ],
    ids=["qwen3", "gpt2", "bytes"],
)
def test_llama_cpp_gives_our_tokens_and_our_greedy_text(flags):
    def llama(program, *words):
        words = [f"llama-{program}", "-m", "m.gguf", *words]
        return subprocess.run(words, capture_output=True, check=True).stdout.decode()

    shape = ["--n-layers", 2, "--context-length", 32, "--steps", 60, "--lr", 0.01]
    call(TUNED, *BRIEF, *flags, *shape, "--data", write_text(), "--out", "run").ok()
    call(CONVERT, "--model", "run", "--to", "gguf", "--out", "m.gguf").ok()
    Path("prompt.txt").write_bytes(MIXED.encode())
    ids = json.loads(llama("tokenize", "-f", "prompt.txt", "--no-escape", "--ids", "--log-disable"))
    assert ids == load_pretrained("run").tokenizer.encode(MIXED).tolist()
    greedy = ["--prompt", "The value", "--max-new-tokens", 12, "--temperature", 0]
    ours = call(SAMPLE, "--model", "run", *greedy).ok().out
    assert llama("simple", "-n", "12", "The value").strip() == ours.strip()


def test_a_gguf_file_holds_the_weights_and_the_tokenizer():
    import gguf

    call(TUNED, *SLIGHT, "--arch", "qwen3", "--dry-run", "--out", "run").ok()
    call(CONVERT, "--model", "run", "--to", "gguf", "--out", "m.gguf").ok()
    file = gguf.GGUFReader("m.gguf")
    keys = {tensor.name: tensor.data for tensor in file.tensors}["blk.1.attn_k.weight"]
    assert np.array_equal(keys, saved("run").weights["trf_blocks.1.att.qkv.weight"][32:64])
    assert file.fields["tokenizer.ggml.tokens"].contents()[256] == "<|endoftext|>"
    assert not list(Path().glob("*partial*"))


@pytest.mark.slow
def test_minutes_become_steps_once_and_resume_stays_exact(monkeypatch):
    estimate_steps_at(0.5, monkeypatch)
    flags = [*BRIEF, "--recipe", "modern", "--data", write_text(), "--save-every", 2, "--resume"]
    crash_after(3, TUNED, *flags, "--minutes", 0.08, "--out", "run")
    steps = saved("run").cfg.steps
    assert steps == 10
    estimate_steps_at(None, monkeypatch)  # timing again would fail
    call(TUNED, *flags, "--minutes", 0.08, "--out", "run").ok()
    call(TUNED, *BRIEF, "--config", "run/config.toml", "--out", "again").ok()
    assert_same_run("run", "again")
    rates = losses("run", "lr")
    assert len(rates) == steps and rates[-1] == 0 < rates[-2] < rates[0] == rates[1]
    call(TUNED, *flags, "--minutes", 0.16, "--out", "run").ok()
    assert saved("run").step == 2 * steps


@pytest.mark.slow
def test_a_short_text_is_not_learnt_by_heart_however_long_the_budget(monkeypatch):
    estimate_steps_at(0.01, monkeypatch)
    flags = [
        "--recipe",
        "modern",
        "--data",
        write_text(12_000),
        "--minutes",
        60,
        "--eval-tokens",
        0,
    ]
    assert "by heart" in call(TUNED, *BRIEF, *flags, "--out", "run").ok().out
    summary = read_summary(Path("run"))
    assert summary["val_loss"] < 1.02 * summary["best_val_loss"] and summary["bits_per_byte"] < 3


def test_more_text_or_more_time_never_gives_a_smaller_model():
    grid = [
        [modern.SIZES.index(modern.choose_size(10**t, 10.0**f)) for f in range(10, 21)]
        for t in range(3, 12)
    ]
    assert all(list(line) == sorted(line) for line in (*grid, *zip(*grid, strict=True)))
    assert max(grid[1]) == 0 and grid[-1][-1] == len(modern.SIZES) - 1


@pytest.mark.parametrize("computed", [False, True])
def test_shifted_windows_cover_each_epoch_once_from_a_new_offset(computed):
    call(TUNED, *SLIGHT, "--dry-run", "--out", "run").ok()
    cfg = replace(saved("run").cfg, shift_windows=True, computed_order=computed)
    tokens = np.arange(16 * 25, dtype=np.uint16)  # 24 windows: 6 steps an epoch
    dataset = Dataset(Corpus(tokens, "", "", []), tokens, tokens, "", [])

    def starts(step):  # a new object each time: nothing may depend on the steps before
        return TrainingData(dataset, cfg, World(CPU)).micro_batches(step)[0][0][:, 0].tolist()

    epochs = [[s for step in range(6 * e + 1, 6 * e + 7) for s in starts(step)] for e in range(4)]
    assert all(set(np.diff(sorted(epoch))) == {16} and epoch != sorted(epoch) for epoch in epochs)
    assert len({min(epoch) for epoch in epochs}) > 2


@pytest.mark.slow
def test_ten_billion_tokens_are_shuffled_in_little_memory():
    import tracemalloc

    for shard in range(10):
        with Path(f"{shard}.bin").open("wb") as file:
            file.write(
                np.array(random.Random(shard).choices(range(50257), k=9999), "<u2").tobytes()
            )
            file.truncate(2 * 10**9)
    flags = ["--data", *Path().glob("*.bin"), "--context-length", 16, "--emb-dim", 8, "--dry-run"]
    call(TUNED, *BRIEF, *flags, "--out", "run").ok()
    cfg = saved("run").cfg
    tracemalloc.start()
    huge = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint16), (10**10,), (0,))
    dataset = Dataset(Corpus(huge, "", "", []), huge, huge, "", [])
    TrainingData(dataset, cfg, World(CPU)).micro_batches(10**7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6 and read_summary(Path("run"))["corpus_tokens"] == 10**10


def test_bits_per_byte_counts_the_bytes_of_the_scored_tokens():
    call(
        TUNED,
        *BRIEF,
        "--vocab-size",
        400,
        "--data",
        write_text(),
        "--emb-dim",
        16,
        "--dry-run",
        "--out",
        "run",
    ).ok()
    Path("other.txt").write_bytes(f"~{MIXED}".encode())  # the first token, one byte, is not scored
    result = call(SCRIPTS / "evaluate.py", "--model", "run", "--data", "other.txt", "--json").ok()
    score = json.loads(result.out)
    bits = score["loss"] * score["tokens"] / math.log(2)
    assert score["tokens"] < len(MIXED.encode()) == pytest.approx(bits / score["bits_per_byte"])


def test_sampling_can_stop_at_the_end_of_a_document_and_repeat(monkeypatch):
    call(TUNED, *SLIGHT, "--dry-run", "--out", "run").ok()
    flags = ["--model", "run", "--max-new-tokens", 5, "--prompt", ">"]
    each = [call(SAMPLE, *flags, "--seed", seed).ok().out for seed in (7, 8)]
    assert call(SAMPLE, *flags, "--seed", 7, "--num-samples", 2).ok().out == ("-" * 40 + "\n").join(
        each
    )
    monkeypatch.setattr("common.generate.generate_tokens", lambda *args: iter([97, 256, 98]))
    assert call(SAMPLE, *flags).ok().out == ">a<|endoftext|>b\n"
    assert call(SAMPLE, *flags, "--stop-at-end").ok().out == ">a\n"


def test_a_timed_choice_of_kernel_is_reported_and_kept_on_resume(monkeypatch):
    flags = [*SLIGHT, "--out", "run", "--resume"]
    for steps, gain in ((1, 2.0), (2, 0.5)):
        monkeypatch.setattr(
            "common.planning.speedups.timed_gains", lambda _, gain=gain: {"onednn": gain}
        )
        assert "onednn was timed at 2.00x" in call(TUNED, *flags, "--steps", steps).ok().out
        assert saved("run").cfg.speedups.onednn == onednn_available()


def test_a_gpus_model_is_sized_by_a_timing_and_not_by_its_name(monkeypatch):
    h100 = Machine(choose_precision(find_card("H100")), 10**11, device=torch.device("meta"))

    def width_at(rate):
        monkeypatch.setattr("common.planning.timing.shape_flops_per_second", lambda *args: rate)
        return modern.choose_budget(Options(), 10**9, h100, World(CPU)).size.emb_dim

    assert width_at(1e11) < width_at(1e13) < width_at(3e14) == width_at(None)  # None: it failed


def test_a_rope_model_takes_a_longer_context_and_gpt2_does_not():
    for arch in ("qwen3", "gpt2"):
        call(TUNED, *SLIGHT, "--arch", arch, "--dry-run", "--out", arch).ok()
    longer = ["--data", write_text(), "--context-length", 40]
    score = call(SCRIPTS / "evaluate.py", "--model", "qwen3", *longer).ok()
    call(TUNED, *BRIEF, "--init-from", "qwen3", *longer, "--steps", 1, "--out", "run").ok()
    assert "context length 40" in score.out and saved("run").cfg.model.context_length == 40
    call(TUNED, *BRIEF, "--init-from", "gpt2/best.pt", *longer).refused("16 positions")


def steps_take(seconds_at, monkeypatch):
    """On a pretend clock."""
    clock, end_step = [0.0], Run.end_step

    def slow_step(run, *values):
        clock[0] += seconds_at(run.step)
        end_step(run, *values)

    monkeypatch.setattr(Run, "end_step", slow_step)
    monkeypatch.setattr(
        "common.measure.timing.time", SimpleNamespace(perf_counter=lambda: clock[0])
    )


@pytest.mark.parametrize("script", [TUNED, ROOT / "tests/released/0.2" / TUNED.name])
@pytest.mark.parametrize("estimate", [0.03, 0.25])
def test_a_wrong_estimate_is_corrected_before_an_early_checkpoint(monkeypatch, script, estimate):
    steps_take(lambda step: 0.1, monkeypatch)
    estimate_steps_at(estimate, monkeypatch)
    call(script, *SLIGHT, "--minutes", 0.1, "--save-every", 9, "--lr", 0.01, "--out", "run").ok()
    rates = losses("run", "lr")
    assert len(rates) == 60 and rates[-2] > rates[-1] == pytest.approx(0.001)


@pytest.mark.parametrize("drift", [0.6, 1.7])
def test_minutes_are_kept_on_a_machine_whose_speed_drifts_and_the_run_repeats(monkeypatch, drift):
    steps_take(lambda step: 0.1 * (drift if step > 20 else 1), monkeypatch)
    estimate_steps_at(0.1, monkeypatch)
    call(TUNED, *SLIGHT, "--minutes", 0.15, "--out", "run").ok()
    assert read_summary(Path("run"))["train_seconds"] == pytest.approx(9, rel=0.01)
    rates = losses("run", "lr")[4:]
    assert rates == sorted(rates, reverse=True) and rates[-1] == pytest.approx(rates[0] / 10)
    call(TUNED, *BRIEF, "--config", "run/config.toml", "--out", "again").ok()
    assert_same_run("run", "again")

    # Once there is a checkpoint, the clock has no say, so a resumed run equals an unbroken one.
    flags = [*SLIGHT, "--minutes", 0.15, "--save-every", 30, "--resume"]
    call(TUNED, *flags, "--out", "unbroken").ok()
    crash_after(40, TUNED, *flags, "--out", "broken")
    drift *= 2
    call(TUNED, *flags, "--out", "broken").ok()
    assert_same_run("unbroken", "broken")


def test_a_cpus_timing_does_not_choose_the_model_unless_it_is_far_faster(monkeypatch):
    def shape_at(rate):
        monkeypatch.setattr(modern, "shape_flops_per_second", lambda *args: rate)
        flags = ["--recipe", "modern", "--minutes", 0.3, "--device", "cpu"]
        options = parse_options("train", [*map(str, flags)])
        return design_run(options, Machine.of(on_cpu("fp32"), World(CPU)), World(CPU)).cfg.model

    assert shape_at(1e9) == shape_at(1e11) != shape_at(1e12)


@pytest.mark.parametrize(("percent_busy", "seconds_kept"), [(0, 7 * 24 * 3600), (90, 60)])
def test_no_timing_is_kept_for_good(monkeypatch, percent_busy, seconds_kept):
    monkeypatch.setattr("psutil.cpu_percent", lambda interval: percent_busy)
    hardware, start = find_card("H100"), time.time()
    for later, new, expected in (0, 1.0, 1.0), (0.5, 2.0, 1.0), (1.5, 3.0, 3.0):
        monkeypatch.setattr(time, "time", lambda later=later: start + later * seconds_kept)
        assert remembered(hardware, "a timing", lambda new=new: new) == expected
