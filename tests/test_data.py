"""From tokens to batches, and data as the training script meets it."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from test_text_downloads import server as server
from test_text_files import TEXT, write

from common.config import Speedups
from common.data import TrainingData
from common.distributed import World
from common.text.token_cache import Corpus
from helpers import CPU, QUICK, TUNED, spawn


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
