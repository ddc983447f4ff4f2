"""Sampling and scoring."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from common import generate
from common.config import Speedups
from common.distributed import World
from common.generate import Sampling, generate_text, generate_tokens, pick_token
from common.measure.evaluate import evaluate
from common.text.tokenizer import load_tokenizer
from helpers import CPU, QUICK, SCRIPTS, SMALL, TUNED, call, fork, on_cpu, random_weights, sped_up

FP32 = on_cpu("fp32")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("prompt_length", [1, 5, 16, 30])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, 20, 0.9, seed=3)])
def test_the_cache_changes_no_token_even_past_the_context(sampling, prompt_length, fused):
    model = sped_up(SMALL, random_weights(), Speedups(fused_attention=fused)).eval()
    arguments = (model, list(range(prompt_length)), 25, sampling, FP32)
    cached = list(generate_tokens(*arguments))
    assert len(cached) == 25 and cached == list(generate_tokens(*arguments, use_cache=False))


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1.0), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(0.5), [0.029, 0.725, 0.065, 0.181]),
        (Sampling(1.0, top_k=2), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(1.0, top_k=99, top_p=0.8), [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
        (Sampling(1e-300, top_p=1e-9), [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_its_distribution(sampling, expected):
    logits, generator = torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), torch.Generator().manual_seed(0)
    counts = Counter(pick_token(logits, sampling, generator) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)
    assert all(expected[token] for token in counts)


def test_padded_rows_are_never_sampled():
    model = sped_up(SMALL, random_weights(), Speedups(pad_vocab=True)).eval()
    model.out_head.weight.data[257:] = 100 * torch.randn(63, 32)
    assert max(generate_tokens(model, [1], 50, Sampling(1.0), FP32)) < 257


def test_a_character_split_across_tokens_comes_out_whole(monkeypatch):
    monkeypatch.setattr(generate, "generate_tokens", lambda *args: iter("é🙂".encode()))
    pieces = generate_text(None, load_tokenizer("bytes"), "", 6, Sampling(), FP32)
    assert list(filter(None, pieces)) == ["é", "🙂"]


@pytest.mark.slow
def test_the_sample_command():
    call(TUNED, *QUICK, "--dry-run", "--out", "run").ok()

    def sample(prompt, seed=1):
        return call(
            SCRIPTS / "sample.py", "--model", "run", "--prompt", prompt, "--seed", seed
        ).ok()

    for prompt in ("", "日本語 $x {y}", "a<|endoftext|>b", "long " * 20):
        result = sample(prompt)
        assert result.out.startswith(prompt) and len(result.out) > len(prompt) + 10
        assert ("last 16 tokens" in result.err) == (len(prompt) > 50)
    assert sample("a").out == sample("a").out != sample("a", seed=2).out


@pytest.mark.parametrize("length", [2, 16, 17, 18, 49, 100])
def test_each_token_but_the_first_is_scored_once(length):
    model = sped_up(replace(SMALL, drop_rate=0.5), random_weights())
    tokens = torch.randint(257, (length,))
    score = evaluate(model, tokens.numpy().astype(np.uint16), 16, FP32, World(CPU), batch_size=2)
    assert model.training
    logits = torch.cat([model.eval()(window[None])[0] for window in tokens[:-1].split(16)])
    assert score.loss == pytest.approx(
        F.cross_entropy(logits.double(), tokens[1:]).item(), rel=1e-6
    )
    assert (score.tokens, score.correct) == (length - 1, (logits.argmax(1) == tokens[1:]).sum())


def test_a_tie_is_won_by_one_token_only():
    weights = random_weights() | {"out_head.weight": torch.zeros(257, 32)}
    tokens = np.array([5, 0, 1, 0, 2], np.uint16)
    assert evaluate(sped_up(SMALL, weights), tokens, 16, FP32, World(CPU)).correct == 2


@pytest.mark.slow
def test_counts_are_exact_in_bf16_and_on_two_ranks():
    weights = random_weights()  # made to predict "a", whatever it reads
    weights["final_norm.weight"].zero_()
    weights["out_head.weight"][ord("a")] = 100 * weights["final_norm.bias"]
    torch.save(weights, "model.pth")
    Path("text.txt").write_text("aab" * 1001)
    flags = ["--model", "model.pth", "--n-heads", 2, "--tokenizer", "bytes", "--data", "text.txt"]
    flags += ["--device", "cpu", "--precision", "bf16", "--batch-size", 5, "--json"]
    script = SCRIPTS / "evaluate.py"
    for result in (call(script, *flags), fork(script, *flags, ranks=2)):
        score = json.loads(result.ok().out)
        assert (score["tokens"], score["correct"]) == (3002, 2001)
    call(script, *flags, "--context-length", 17).refused("16 positions")
