"""--teach-copying: the wired heads, the changed batches, and when the recipe uses them."""

import json
import random
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from common import copying
from common.building.architectures import initial_model
from common.config import ModelConfig
from common.loss import IGNORED
from common.measure.flops import flops_per_step, flops_per_token
from common.support.errors import UserError
from common.text.dataset import Corpus, Dataset
from common.text.tokenizer import load_tokenizer
from helpers import (
    BRIEF,
    CPU,
    DDP,
    FSDP,
    SCRIPTS,
    TUNED,
    assert_same_run,
    call,
    crash_after,
    fork_all,
    losses,
    run_settings,
    saved,
    write_story,
)

MODEL = ModelConfig(257, 256, 128, 4, 2, tie_head=True, arch="qwen3", rope_base=copying.ROPE_BASE)
CFG = run_settings(model=MODEL, context_length=256, recipe="modern", teach_copying=True)
BYTES = load_tokenizer("bytes")
TAUGHT = [*BRIEF, "--recipe", "modern", "--data", "story.txt", "--teach-copying", "--steps", 7]
TAUGHT += ["--emb-dim", 48, "--n-heads", 3, "--context-length", 128, "--batch-size", 2]


def batch(text, step, rank=0, ranks=1):
    tokens = np.asarray(text if isinstance(text, np.ndarray) else BYTES.encode(text))
    dataset = Dataset(Corpus(tokens, "", "", []), tokens, tokens, "", [])
    world = SimpleNamespace(device=CPU, rank=rank, size=ranks)
    passes = copying.CopyingData(dataset, CFG, world, BYTES).micro_batches(step)
    return [torch.cat(parts) for parts in zip(*passes, strict=True)]


@pytest.mark.parametrize("gap", [0, 150])
def test_the_first_weights_already_expect_a_repeat_near_or_far(gap):
    order = torch.stack([torch.randperm(257) for _ in range(8)])
    tokens = torch.cat([order[:, : 20 + gap], order[:, :20]], 1)

    def loss_on_the_repeat(cfg):
        return F.cross_entropy(initial_model(cfg)(tokens)[:, -20:-1].mT, tokens[:, -19:])

    by_chance, unwired = np.log(257), replace(CFG, teach_copying=False)
    assert loss_on_the_repeat(CFG) + 1 < by_chance < loss_on_the_repeat(unwired)


def test_every_step_has_as_many_tokens_and_its_flops_are_counted_for_its_own_windows():
    shapes = [tuple(batch("text " * 999, step)[0].shape) for step in range(1, 11)]
    assert shapes == [(4, 256), *[(16, 64)] * 4] * 2
    counted = np.mean([rows * n * flops_per_token(MODEL, n) for rows, n in shapes])
    assert flops_per_step(CFG, Dataset(None, [], [], "", [])) == pytest.approx(counted, rel=1e-3)


def test_a_respelling_keeps_the_case_and_counts_only_once_it_has_been_seen(monkeypatch):
    monkeypatch.setattr(copying, "TOKENS_PER_PHRASE", 1e99)
    inputs, targets = batch("<<A>>b  " * 999, 201)  # a long step
    for row, wanted in zip(inputs.tolist(), targets.tolist(), strict=True):
        text = BYTES.decode(row)
        for before, is_of_its_kind in (("<<", str.isupper), (">>", str.islower)):
            places = [i + 2 for i in range(len(text) - 2) if text.startswith(before, i)]
            [letter] = {text[place] for place in places}
            assert is_of_its_kind(letter)
            assert letter in "Ab" or wanted[places[0] - 1] == IGNORED
            assert all(wanted[place - 1] == row[place] for place in places[1:])
    assert set(BYTES.decode(inputs.flatten().tolist())) > set("<>Ab ")


def test_a_planted_token_counts_only_where_copying_would_predict_it():
    inputs, targets = batch(np.full(5000, BYTES.encode(" ")[0]), 2)
    space, copied = BYTES.encode(" ")[0], 0
    for row, wanted in zip(inputs.tolist(), targets.tolist(), strict=True):
        pairs = Counter()
        for place, (token, target) in enumerate(zip(row, wanted, strict=True)):
            copied += target not in (space, IGNORED) and pairs[token, target] > 0
            pairs[token, row[min(place + 1, len(row) - 1)]] += 1
    counted = ((targets != space) & (targets != IGNORED)).sum()
    assert counted >= copied > 0.8 * counted > 24  # one phrase may cover another's first place
    assert (targets[:, :-1] == inputs[:, 1:])[targets[:, :-1] != IGNORED].all()


def test_the_ranks_share_the_batch_of_one_process():
    text = Path(write_story(words=2000)).read_text()
    for step in (1, 2):
        halves = zip(*(batch(text, step, rank, 2) for rank in (0, 1)), strict=True)
        assert all(map(torch.equal, map(torch.cat, halves), batch(text, step)))


def test_the_share_of_repeats_is_that_of_a_plain_count():
    tokens = np.random.RandomState(0).randint(3, size=3000)
    phrases = [tuple(tokens[i : i + 6]) for i in range(len(tokens) - 5)]
    soon = np.mean([phrase in phrases[max(i - 255, 0) : i] for i, phrase in enumerate(phrases)])
    assert copying.repeated_share(tokens) == pytest.approx(soon, abs=0.003) and 0.2 < soon < 0.4


@pytest.mark.slow
def test_the_recipe_teaches_copying_only_on_a_text_that_repeats_itself():
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnop", k=5)) for _ in range(3000)]
    lines = [" ".join(draw.choices(words, k=8)) + "\n" for _ in range(12_000)]
    Path("prose.txt").write_text("".join(lines))
    Path("song.txt").write_text("".join(lines[n - 2 * (n % 4 == 0)] for n in range(len(lines))))

    def shape(*flags):
        words = ["--recipe", "modern", "--simulate", "CPU", "--json", "--data", *flags]
        plan = json.loads(call(SCRIPTS / "plan.py", *words).ok().out)
        return plan["batch_size"], plan["context_length"]

    assert shape("song.txt") == shape("prose.txt", "--teach-copying") == (4, 512)
    assert shape("prose.txt") == shape("song.txt", "--no-teach-copying") == (16, 128)
    assert shape("song.txt", "--n-layers", 1) == (16, 128)


def test_a_model_that_cannot_be_taught_is_refused():
    write_story()
    for flags in (["--arch", "gpt2"], ["--n-layers", 1], ["--context-length", 130]):
        call(TUNED, *TAUGHT, *flags).refused("--teach-copying", "leave it out")
    with pytest.raises(UserError, match="--no-teach-copying"):
        initial_model(replace(CFG, model=replace(MODEL, arch="llama")))  # it has no QK-norm


@pytest.mark.slow
def test_a_taught_run_resumes_repeats_and_exports_and_two_ranks_agree():
    from transformers import AutoModelForCausalLM

    write_story(words=2000)
    report = call(TUNED, *TAUGHT, "--out", "run").ok().out
    assert "taught to copy" in report and "4 have 8 x 32 instead" in report
    crash_after(4, TUNED, *TAUGHT, "--save-every", 2, "--out", "broken")
    shutil.copytree("broken", "fsdp")
    call(TUNED, *BRIEF, "--out", "broken", "--resume", "--no-teach-copying").refused("was True")
    call(TUNED, *BRIEF, "--out", "broken", "--resume").ok()
    call(TUNED, *BRIEF, "--config", "run/config.toml", "--out", "again").ok()
    assert_same_run("run", "broken")
    assert_same_run("run", "again")
    fork_all(
        [DDP, *TAUGHT, "--out", "ddp"], [FSDP, *BRIEF, "--out", "fsdp", "--resume"], ranks=2
    ).ok()
    for other in ("ddp", "fsdp"):
        assert losses(other) == pytest.approx(losses("run"), abs=2e-3)

    call(SCRIPTS / "convert.py", "--model", "run/checkpoint.pt", "--to", "hf", "--out", "hf").ok()
    tokens, run = torch.randint(257, (1, 100)), saved("run")
    theirs = AutoModelForCausalLM.from_pretrained("hf")(tokens).logits
    torch.testing.assert_close(
        initial_model(run.cfg, run.weights)(tokens), theirs, atol=1e-4, rtol=0
    )
