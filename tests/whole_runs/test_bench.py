"""That the ladder and the benchmark run and judge rightly. No test here depends on a speed."""

import csv
import json
import shutil
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from bench import curves, learning, peer, race
from bench.climbing.rungs import Rung, as_words, build_rungs
from bench.finetuning.records import split_records
from bench.finetuning.speed import epochs_in_turns
from bench.ladder import judge
from bench.launch import Timings
from bench.paired.turns import Player, take_turns
from bench.throughput import stand_in_tokenizer
from common.commands.inference import open_model
from common.config import ModelConfig
from common.flags.parser import parse_options
from common.measure.cards import described_cards
from common.measure.counts import StepCounter, totals
from common.measure.flops import count_parameters, flops_per_token
from common.measure.ratio import paired_ratio
from common.text.tokenizer import load_tokenizer
from helpers import CPU, SCRIPTS, SMALL, call, write_story
from open_models import records, save_model, save_tokenizer, write_records


def rungs_on(hardware):
    return build_rungs(hardware, Namespace(batch=4, precision="auto", ranks=[2], skip=[]))


@pytest.mark.parametrize(
    ("card", "precision", "off"),
    [
        ("T4", "fp16", {"onednn", "reuse_memory", "recompute_gelu"}),
        ("A100", "bf16", {"onednn", "reuse_memory", "recompute_gelu"}),
        ("Apple", "fp32", {"compile", "onednn", "reuse_memory", "recompute_gelu", "pin_memory"}),
    ],
)
def test_the_top_rung_is_what_the_manual_says_of_a_long_run(card, precision, off):
    top = next(r for r in rungs_on(described_cards()[card]) if r.name == "larger batch").flags
    never = {"fast_dropout", "activation_checkpointing", "cast_frozen", "share_prefix"}
    never |= {"cuda_graphs"} if card == "Apple" else set()
    assert {name for name, value in top.items() if value is False} == off | never
    assert top["precision"] == precision


@pytest.mark.parametrize("card", ["CPU", "A100"])
def test_the_rungs_that_others_stand_on_all_have_one_shape(card):
    rungs = rungs_on(described_cards()[card])
    shapes = {(rung.below.flags["batch_size"], rung.below.flags["dropout"]) for rung in rungs[1:]}
    assert shapes == {(4, 0)}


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
    noisy = judge(rung([105, 95, 120], 5.000001, base), base, [5.0])
    clear = judge(rung([190, 200, 220], 5.0001, base), base, [5.0])
    assert noisy["within_noise"] and noisy["loss_matches"]
    assert (
        not clear["within_noise"]
        and not clear["loss_matches"]
        and clear["gain"] == pytest.approx(2)
    )


@pytest.mark.slow
def test_the_ladder_runs():
    flags = ["--tokenizer", "bytes", "--batch-size", 1, "--steps", 2, "--rounds", 1, "--out", "out"]
    flags = [SCRIPTS / "speed_ladder.py", *flags, "--device", "cpu", "--precision", "fp32"]
    call(*flags, "--only", "TF32").refused("no TF32")
    call(*flags, "--only", "chunked", "--skip", "reuse").ok()
    ran = json.loads(Path("out/ladder.json").read_text())["rungs"]
    assert [r["name"] for r in ran] == ["the book's recipe", "chunked loss"]
    assert set(ran[1]["flags"]) - set(ran[0]["flags"]) == {"--chunked-loss"}
    assert all(r["loss_matches"] and "--no-reuse-memory" in r["flags"] for r in ran)
    assert Path("out/ladder.png").exists()
    assert ran[1]["low"] <= ran[1]["gain"] <= ran[1]["high"]
    assert ran[0]["shape"] == ran[1]["shape"] == "tiny, bytes, 1 x 1024"
    assert ran[0]["milliseconds"] == pytest.approx(1000 * 1024 / ran[0]["tokens_per_second"])
    assert ran[0]["milliseconds"] / ran[1]["milliseconds"] == pytest.approx(ran[1]["gain"])
    assert all(r["flops"] > 0 and r["bytes_moved"] > 0 and r["kernels"] > 100 for r in ran)


def test_the_interval_holds_the_true_ratio_19_times_in_20_despite_drift_and_interruptions():
    rng, hits = np.random.RandomState(0), 0
    for _ in range(400):
        drift = np.exp(rng.normal(0, 0.3, 20))
        noise = np.exp(rng.normal(0, 0.05, (2, 20))) / np.where(rng.rand(2, 20) < 0.03, 3, 1)
        ratio = paired_ratio(1.2 * drift * noise[0], drift * noise[1])
        hits += ratio.low <= 1.2 <= ratio.high
    assert 0.92 < hits / 400 < 0.98


def test_turns_alternate_and_go_on_until_the_ratio_is_known():
    order, rng = [], np.random.RandomState(0)

    class Noisy(Player):
        def run(self, steps):
            order.append(self.work)
            return np.exp(rng.normal(0, 0.1))

    ratio = take_turns(Noisy(3), Noisy(2), seconds=1e9)
    assert order[:8] == [3, 2, 2, 3] * 2 and ratio.pairs > 30
    assert ratio.is_within(0.05) and ratio.gain == pytest.approx(1.5, rel=0.05)


def test_the_counts_are_those_worked_out_by_hand():
    x, w = torch.ones(8, 16), torch.ones(32, 16)
    with StepCounter() as counter:
        (x @ w.T).relu_().view(-1)
    moved = 4 * (8 * 16 + 32 * 16 + 8 * 32) + 4 * 2 * 8 * 32
    counts = totals(counter.kernels)
    assert (counts["flops"], counts["bytes_moved"], counts["kernels"]) == (
        2 * 8 * 16 * 32,
        moved,
        2,
    )


@pytest.mark.slow
def test_an_a100s_bounds_lie_above_what_the_book_measured():
    rungs = json.loads(call(SCRIPTS / "speed_ladder.py", "--simulate", "A100", "--json").ok().out)
    first, *_ = measured = [r for r in rungs["rungs"] if "book_tokens_per_second" in r]
    assert first["flops"] == 8 * 1024 * flops_per_token(ModelConfig(50257, 1024, 768, 12, 12), 1024)
    assert len(measured) == 11
    assert all(r["tokens_per_second_bound"] > r["book_tokens_per_second"] for r in measured)
    call(SCRIPTS / "speed_ladder.py", "--simulate", "A100", "--rounds", 2).refused("--rounds")


def test_the_fine_tuning_benchmark_splits_records_as_chapter_7_does():
    train, test, validation = split_records([write_records(rows=records(1100))])
    assert (len(train), len(test), len(validation)) == (935, 110, 55)
    assert train + test + validation == records(1100)


def test_a_flag_that_does_nothing_in_this_kind_of_ladder_is_refused():
    ladder = SCRIPTS / "speed_ladder.py"
    call(ladder, "--learning", "--batch-size", 2).refused("--batch-size", "with --learning")
    call(ladder, "--minutes", 1).refused("--minutes", "without --learning")


def test_several_benchmarks_can_make_the_stand_in_tokenizer_at_once():
    with ThreadPoolExecutor(4) as pool:
        [folder] = set(pool.map(lambda _: stand_in_tokenizer(), range(8)))
    assert load_tokenizer(folder).vocab_size == 50257


def test_the_peers_have_our_shape():
    counts = [
        sum(p.numel() for p in peer.build_peer(name, SMALL).parameters())
        for name in ("book", "transformers")
    ]
    qkv_bias = 3 * SMALL.emb_dim * SMALL.n_layers  # GPT-2 cannot leave it out
    assert counts == [count_parameters(SMALL), count_parameters(SMALL) + qkv_bias]


def test_a_peer_can_time_itself_as_in_the_first_release():
    timings = Timings()
    timings.add(peer.time_peer(peer.Job("book", "eager", asdict(SMALL), 2, 3, "cpu", "fp32")))
    assert len(timings.rounds[0]) == 2 and timings.median > 0 < timings.peak_memory_bytes


def test_the_books_fine_tuning_peer_meets_every_record_in_any_epoch_of_turns(monkeypatch):
    seen, loss_function = [], peer.loss_function

    def watched(model, job):
        return lambda x, y: seen.extend(x.tolist()) or loss_function(model, job)(x, y)

    monkeypatch.setattr(peer, "loss_function", watched)
    small = replace(SMALL, vocab_size=50257, context_length=1024, emb_dim=2, n_layers=1)
    monkeypatch.setattr(peer, "ModelConfig", lambda *_, **__: small)
    file = str(write_records(rows=records(6)))
    job = peer.Job("book", "eager", {}, 2, 3, "cpu", "fp32", pretrained="bytes", records=file)
    step, _ = peer._warmed_up(job)
    assert len(seen) == 2 * peer.FINETUNING_WARM_UP
    seen.clear()
    for _ in range(3):
        step()
    assert len(set(map(tuple, seen))) == 6


@pytest.mark.slow
def test_the_quick_benchmark_needs_no_network_and_writes_its_table(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", "empty")
    flags = ["--quick", "--preset", "tiny", "--batch-size", 1, "--steps", 2, "--out", "out.json"]
    flags += ["--rounds", 1]
    call(SCRIPTS / "benchmark.py", *flags, "--device", "cpu", "--precision", "fp32").ok()
    rows = [
        line.split("|")[1:-1] for line in Path("out.md").read_text().splitlines() if "|" in line
    ]
    gains = {row[0].strip(): row[-1].split("x")[0].strip() for row in rows[2:]}
    assert list(gains) == ["book, eager", "transformers, eager"]
    [result] = json.loads(Path("out.json").read_text())["throughput"]
    smallest = min(float(gain) for gain in gains.values())  # over the fastest peer
    assert round(result["against"]["as shipped"]["speed"], 2) == smallest
    # Beside each peer stands 01's speed in that peer's own turns, and not over all the turns.
    turns = np.ravel(result["timings"]["gptspeed 01"]["rounds"])
    first = result["peers"]["book, eager"]["pairs"]
    beside = [row[1].split()[0] for row in rows[2:]]
    medians = [np.median(part) for part in (turns[:first], turns[first:])]
    assert [float(text.replace(",", "")) for text in beside] == pytest.approx(medians, abs=0.5)


def test_a_part_of_the_cards_benchmark_that_fails_or_hangs_costs_only_itself(monkeypatch):
    programs = {
        "peers": "import sys; print('half done'); sys.exit('no memory')",
        "lora": "import time; time.sleep(600)",
        "ladder": "print(open('out.md').read().count('##'), 'parts were written')",
    }
    monkeypatch.setattr("bench.card.SECONDS", {"peers": 3, "lora": 0, "ladder": 60})
    monkeypatch.setattr("bench.card._command", lambda p, *_: [sys.executable, "-c", programs[p]])
    result = call(SCRIPTS / "benchmark.py", "--parts", "card", "--out", "out.json")
    result.refused("peers, lora")
    parts = json.loads(Path("out.json").read_text())["card"]
    assert [part["outcome"] for part in parts.values()] == ["failed", "out of time", "done"]
    assert all(words in Path("out.md").read_text() for words in ("no memory", "half", "2 parts"))


@pytest.mark.slow
def test_lora_is_timed_beside_peft_with_no_network(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    flags = ["--quick", "--parts", "finetuning", "--preset", "tiny", "--steps", 2]
    call(SCRIPTS / "benchmark.py", *flags, "--precision", "fp32", "--out", "out.json").ok()
    [result] = json.loads(Path("out.json").read_text())["finetuning"]
    assert "PEFT" in result["name"] and result["records"] == 16
    assert result["speed"] == pytest.approx(np.divide(*result["records_per_second"]))


def measured(part, *flags):
    flags = ["--parts", part, *flags, "--device", "cpu", "--precision", "fp32", "--out", "out.json"]
    out = call(SCRIPTS / "benchmark.py", *flags).ok().out
    return json.loads(Path("out.json").read_text())[part], out


def test_an_epochs_speed_is_all_its_records_over_all_its_seconds():
    order, seconds = [], {8: iter([1, 3, 2, 6]), 4: iter([1, 1, 1, 1])}

    class Scripted(Player):
        def run(self, steps):
            order.append(self.work)
            return next(seconds[self.work])

    epochs_in_turns(ours := Scripted(8), Scripted(4), steps=2, epochs=2)
    assert ours.timings.medians == pytest.approx([16 / 4, 16 / 8]) and order == [8, 4, 4, 8] * 2


@pytest.mark.parametrize(("theirs", "same"), [("base", 4), ("other", 0)])
def test_answering_counts_the_answers_that_transformers_gives_too(theirs, same, monkeypatch):
    models = {name: save_model(folder=name) for name in ("base", "other")}
    tokenizer = save_tokenizer("base")
    tokenizer.pad_token = tokenizer.eos_token  # as the real model has one
    tokenizer.save_pretrained("base")
    monkeypatch.setattr("bench.sampling.CHAT_MODEL", "base")
    monkeypatch.setattr("bench.sampling.ANSWER_TOKENS", 6)
    monkeypatch.setattr("bench.sampling.pretrained_peer", lambda name: models[theirs])
    result, out = measured("answering", "--data", write_records(rows=records(40)), "--rounds", 1)
    assert result["same_answers"] == same and f"{same} of the 4 answers are the same" in out
    sweep = result["by_batch_size"]
    assert list(sweep) == ["4", "2", "1"] and f"at batch {max(sweep, key=sweep.get)}\n" in out
    first, second = np.divide(result["ours"], result["theirs"])
    assert result["speed"] == pytest.approx(np.sqrt(first * second))
    assert ("llama.cpp, fp32" in result["one_prompt"]) == bool(shutil.which("llama-bench"))


def test_sampling_and_scoring_check_their_results_against_transformers(monkeypatch):
    peers = [save_model("gpt2", "other"), save_model("gpt2")]
    for part in ("sampling", "scoring"):
        monkeypatch.setattr(f"bench.{part}.open_model", lambda _, *rest: open_model("base", *rest))
        monkeypatch.setattr(f"bench.{part}.pretrained_peer", lambda name: peers[-1])
    monkeypatch.setattr("bench.sampling.NEW_TOKENS", 4)
    result, _ = measured("sampling", "--rounds", 1)
    assert result["same_tokens"] and len(result["gptspeed"]) == len(result["transformers"]) == 2
    endings = ["cat", "mat", "dogs", "café"]
    rows = [{"activity_label": "a", "ctx": "the", "endings": endings, "label": n} for n in range(4)]
    Path("task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, out = measured("scoring", "--task", "hellaswag", "--data", "task.jsonl", "--rounds", 1)
    assert "Of 4, we get 1 right, and transformers 1." in out
    peers.pop()
    flags = ["--parts", "sampling", "--precision", "fp32"]
    call(SCRIPTS / "benchmark.py", *flags).refused("different tokens")


def test_spam_is_counted_again_without_the_messages_that_were_trained_on(monkeypatch):
    save_model()
    monkeypatch.setattr("bench.finetuning.answers.MODEL", "base")
    train = [(f'{n}, "the"\ncat', n % 2) for n in range(16)]
    # Each message has both labels in the test, so whatever the model picks, half are right.
    texts = [text for text, _ in train[:3]] + [f"{train[3][0]} ", "two dogs"]
    test = [(text, label) for text in texts * 2 for label in (0, 1)]
    for name, rows in {"train": train, "validation": test[-4:], "test": test}.items():
        with Path(f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("Text", "Label"), (" ", 1), ("no label",), *rows])
    result, out = measured("spam", "--data", ".", "--seeds", 2)
    assert (result["messages"], result["unseen"]) == (20, 8) and "Of the 8 unseen" in out
    assert [(run["exact"], run["exact_unseen"]) for run in result["runs"]] == [(10, 4)] * 2
    assert len({run["val_loss"] for run in result["runs"]}) == 2  # each seed has its own run
    Path("test.csv").write_text("message,kind\nHello,ham\n")
    call(SCRIPTS / "benchmark.py", "--parts", "spam").refused("test.csv", "a Text and a Label")


def test_the_answers_of_a_tuned_model_are_scored_against_the_test_records(monkeypatch):
    save_model()
    monkeypatch.setattr("bench.finetuning.answers.MODEL", "base")
    monkeypatch.setattr("bench.finetuning.answers.NEW_TOKENS", 3)
    result, out = measured("answers", "--data", write_records(rows=records(40)), "--seeds", 1)
    [run] = result["runs"]
    assert len(run["answers"]) == result["test_records"] == 4
    assert result["median"]["chrf"] == run["chrf"] and f"{run['val_loss']:.4g}" in out


def test_a_model_that_is_cast_to_bf16_learns_but_its_gains_stay_at_1():
    flags = [*curves.FLAGS, "--device", "cpu", "--n-layers", "1", "--emb-dim", "32", "--steps", "4"]
    curve, frozen = curves.train_cast_model([*flags, "--eval-tokens", "256", "--lr", "0.001"])
    assert curve[4] < curve[0] and frozen == 1  # In fp32, every gain would move by about the rate.


def test_time_to_quality_stops_each_rival_at_the_books_loss(monkeypatch):
    def train(script, flags):
        is_rival = "--target-loss" in flags
        assert not is_rival or flags[-1] == 5.0
        summary = {"val_loss": 5.5 if "adamw" in flags else 5.0, "tokens": 1}
        return summary | {"train_seconds": 2 if is_rival else 20, "precision": {"name": "fp32"}}

    monkeypatch.setattr("bench.quality.train", train)
    out = call(SCRIPTS / "benchmark.py", "--parts", "quality", "--seeds", 1, "--book-lr").ok().out
    adamw, muon = (line for line in out.splitlines() if "01, " in line)
    assert "not reached" in adamw and "10.0" in muon


@pytest.mark.slow
def test_the_learning_ladder_runs_and_changes_the_flags_of_the_rung_below(started):
    rungs = list(learning.learning_rungs().values())
    assert all(a != b for a, b in pairwise(rungs)) and "share_spelling" not in rungs[-1]
    assert len({flags["lr"] for flags in rungs if "lr" in flags}) == 1  # no rung raises the rate
    for flags in rungs:
        parse_options("train", as_words(flags))
    flags = ["--learning", "--minutes", 0.002, "--data", write_story(words=2000), "--only", "Muon"]
    flags += ["--seeds", 1, "--rates", 0.01]
    call(SCRIPTS / "speed_ladder.py", *flags, "--device", "cpu", "--out", "out").ok()
    below, top = json.loads(Path("out/learning.json").read_text())["rungs"]
    assert top["difference"] == pytest.approx(top["bits_per_byte"] - below["bits_per_byte"])
    assert top["against"] == "clipping" and Path("out/learning.png").exists()


@pytest.mark.slow
def test_the_races_peer_has_nanogpts_size_and_its_time_is_scaled(monkeypatch):
    block = sum(p.numel() for p in race.PeerBlock().parameters())
    assert 4 * block + 128 + 65 * 128 == 795_904  # nanoGPT prints 0.80M
    monkeypatch.setattr(race, "TIMED_STEPS", 2)
    clock = iter([10, 13])
    monkeypatch.setattr(race, "now", lambda device: next(clock))
    assert race.time_unit(CPU) == 3000
