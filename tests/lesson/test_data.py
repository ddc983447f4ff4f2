"""From tokens to batches, and data as the training script meets it."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from test_text_downloads import server as server
from test_text_files import TEXT, write

from common.config import Speedups
from common.data import TrainingData, with_divisors
from common.distributed import World
from common.model import GPTModel
from common.text.dataset import Corpus, Dataset
from helpers import CPU, QUICK, SMALL, TUNED, run_settings, spawn


@pytest.mark.slow
def test_the_locale_plays_no_part():
    write("a.txt", TEXT * 10)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = [*QUICK, "--data", "a.txt", "--dry-run", "--sample-tokens", 40]
    assert f"{len(TEXT.encode()) * 10} tokens" in spawn(TUNED, *flags, env=ascii_only).ok().out


@pytest.mark.slow
def test_an_unreachable_hub_names_the_offline_routes(server):
    env = {"HF_ENDPOINT": server.url, "HF_HOME": str(Path("hub").resolve())}
    spawn(TUNED, "--dry-run", env=env).refused("--tokenizer bytes", "vocab.json", "HF_ENDPOINT")


def test_batches_cover_an_epoch_once_and_ranks_take_slices():
    tokens = Corpus(np.arange(108, dtype=np.uint16), "", "", [])  # 24 training windows of 4
    cfg = SimpleNamespace(
        context_length=4, batch_size=6, micro_batch_size=3, seed=1, speedups=Speedups()
    )

    def starts(step, rank=0, size=1):
        batches = TrainingData(tokens, cfg, World(CPU, rank, size)).micro_batches(step)
        assert all(torch.equal(targets, inputs + 1) for inputs, targets in batches)
        return [start for inputs, _ in batches for start in inputs[:, 0].tolist()]

    first, second = (
        [s for step in steps for s in starts(step)] for steps in ((1, 2, 3, 4), (5, 6, 7, 8))
    )
    assert sorted(first) == sorted(second) == list(range(0, 96, 4))
    assert first != second
    assert starts(3) == starts(3, 0, 2) + starts(3, 1, 2)


def test_targets_are_the_next_tokens_and_the_ranks_share_each_epoch_without_overlap():
    tokens = np.arange(16 * 24 + 1, dtype=np.uint16)
    dataset = Dataset(Corpus(tokens, "", "", []), tokens, tokens, "", [])

    def starts(step, rank):
        data = TrainingData(dataset, run_settings(), World(CPU, rank, 2))
        [(inputs, targets)] = data.micro_batches(step)
        assert torch.equal(targets, inputs + 1)
        return inputs[:, 0].tolist()

    epochs = [
        [s for step in range(e, e + 6) for r in (0, 1) for s in starts(step, r)] for e in (1, 7)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(0, 16 * 24, 16))
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("size", [1, 2, 4])
def test_masked_targets_give_the_whole_batchs_loss_and_gradient_however_it_is_cut(size):
    model, (inputs, targets) = GPTModel(SMALL), torch.randint(257, (2, 4, 16))
    targets[0], targets[1, :13], targets[2, :2] = -100, -100, -100
    micro_batches = list(zip(inputs.split(size), targets.split(size), strict=True))
    cut = sum(model(x, y) / by for x, y, by in with_divisors(micro_batches, World(CPU)))
    results = [
        (loss, torch.autograd.grad(loss, model.pos_emb.weight))
        for loss in (cut, model(inputs, targets))
    ]
    torch.testing.assert_close(*results)
