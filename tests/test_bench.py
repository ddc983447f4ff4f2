"""That the ladder and the benchmark run and judge rightly. No test here depends on a speed."""

import json
from argparse import Namespace
from pathlib import Path

import pytest

from bench.ladder import Rung, build_rungs, judge
from bench.launch import Timings
from bench.peer import build_peer
from common.measure.cards import described_cards
from common.measure.flops import count_parameters
from common.precision import choose_precision, detect_hardware
from common.run.speedups import COMPILE_FROM_FLOPS, default_speedups
from helpers import QUICK, SCRIPTS, SMALL, TUNED, call, write_story


def rungs_on(hardware):
    return build_rungs(hardware, Namespace(batch=4, precision="auto", ranks=[2], skip=[]))


@pytest.mark.parametrize("card", ["T4", "A100", "Apple", "CPU", "here"])
def test_the_top_rung_is_what_01_does_in_a_long_run(card):
    hardware = described_cards().get(card) or detect_hardware("cpu")
    precision = choose_precision(hardware)
    top = next(rung for rung in rungs_on(hardware) if rung.name == "larger batch").flags
    expected = vars(default_speedups(precision, COMPILE_FROM_FLOPS)).copy()
    expected["fast_dropout"] = False  # the ladder has no dropout
    expected["chunked_loss"] = not expected["compile"]
    assert top == expected | {"precision": precision.name, "batch_size": 8}


def test_a_rung_that_cannot_act_says_why():
    blocked = {rung.name: rung.blocked for rung in rungs_on(described_cards()["CPU"])}
    assert "no TF32" in blocked["TF32"] and "CUDA" in blocked["pinned memory"]
    assert "emulated" in blocked["bf16"]


def test_noise_and_a_drifting_loss_are_called_out():
    def rung(rates, loss, below=None):
        timings = Timings([[rate] for rate in rates])
        return Rung(
            "", {}, flags={"precision": "fp32"}, below=below, timings=timings, losses=[loss]
        )

    base = rung([95, 100, 110], 5.0)
    noisy = judge(rung([105, 115, 120], 5.0, base), base, [5.0])
    clear = judge(rung([190, 200, 210], 5.1, base), base, [5.0])
    assert noisy["within_noise"] and noisy["loss_matches"]
    assert not clear["within_noise"] and not clear["loss_matches"] and clear["gain"] == 2


def test_the_ladder_runs():
    skipped = ["mask", "fused", "reuse", "onednn", "16", "native", "compile", "padding", "fp8"]
    skipped += ["GELU"]
    flags = ["--tokenizer", "bytes", "--batch-size", 1, "--steps", 2, "--rounds", 1, "--out", "out"]
    result = call(SCRIPTS / "speed_ladder.py", *flags, "--device", "cpu", "--skip", *skipped).ok()
    ran = [r for r in json.loads(Path("out/ladder.json").read_text())["rungs"] if "gain" in r]
    assert [r["name"] for r in ran] == ["the book's recipe", "chunked loss", "larger batch"]
    assert all(r["loss_matches"] and "--no-pad-vocab" in r["flags"] for r in ran)
    assert "Not run: TF32" in result.out and Path("out/ladder.png").exists()


def test_the_peers_have_our_shape():
    counts = [
        sum(p.numel() for p in build_peer(name, SMALL).parameters())
        for name in ("book", "transformers")
    ]
    qkv_bias = 3 * SMALL.emb_dim * SMALL.n_layers  # GPT-2 cannot leave it out
    assert counts == [count_parameters(SMALL), count_parameters(SMALL) + qkv_bias]


def test_the_benchmark_runs():
    flags = ["--parts", "throughput", "quality", "--device", "cpu", "--out", "out.json"]
    flags += ["--preset", "tiny", "--batch-size", 1, "--dropout", 0, "--steps", 2, "--rounds", 1]
    flags += ["--peers", "transformers, eager", "--seeds", 1, "--book-steps", 2, "--book-lr"]
    call(SCRIPTS / "benchmark.py", *flags, "--data", write_story(words=3000)).ok()
    results = json.loads(Path("out.json").read_text())
    [throughput] = results["throughput"]
    ours, peer = (timing["tokens_per_second"] for timing in throughput["timings"].values())
    assert throughput["against"]["as shipped"]["speed"] == ours / peer
    assert results["quality"]["arrivals"]["the book's recipe"][0]["tokens"] == 2 * 8 * 128


def test_runs_are_overlaid_whatever_their_names():
    for name in ("_a", "b $x^$"):
        call(TUNED, *QUICK, "--steps", 2, "--out", name).ok()
    plot = [SCRIPTS / "plot_runs.py", "_a", "b $x^$", "--out", "both.svg"]
    call(*plot, "--x", "seconds").ok()
    assert all(
        text in Path("both.svg").read_text() for text in ("_a", "b $x^$", "Training seconds")
    )
    call(*plot).refused("--overwrite")
    call(SCRIPTS / "plot_runs.py", "nowhere").refused("metrics.jsonl")
