import os

import pytest
import torch
from hypothesis import settings

from several import skip_closing_extras

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Each test has its own folder and cache, and one thread, as two tests run at a time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPTSPEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    if os.name == "nt":
        monkeypatch.setenv("USE_LIBUV", "0")
    if "unabridged" not in request.keywords:
        skip_closing_extras(monkeypatch.setattr)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    from common.tokenizer import load_tokenizer

    return load_tokenizer("gpt2")
