"""A model whose logits depend on a later token, or on another row, is found out."""

import random
from pathlib import Path

import pytest
import torch
from torch import nn

from common.formats.metrics import read_summary
from common.measure.causality import find_leak
from common.run import runlog
from helpers import (
    QWEN,
    SCRIPTS,
    SLIGHT,
    SMALL,
    TUNED,
    assert_same_run,
    call,
    on_cpu,
    on_stand_in,
    random_weights,
    sped_up,
    write_story,
)

LATER, ROW = "a later token", "another row of the batch"
ITS_OWN = torch.Generator().manual_seed(0)  # the check cannot put this one back


def along_the_tokens(layer):
    return lambda y: layer(y.mT).mT


def experts(y):
    """How many tokens each matmul gets depends on the later ones, and so may its rounding."""
    out, chosen = y.clone(), y[..., 0] > 0
    out[chosen] = (y[chosen] @ torch.eye(32).roll(1, 0).add(0.01)).to(y.dtype)
    return out


def with_mixer(mix, cfg=SMALL):
    model = sped_up(cfg, random_weights(cfg))
    model.tok_emb.register_forward_hook(lambda layer, args, y: mix(y))
    return model


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("make", "leak"),
    [
        (lambda: lambda y: y + y.roll(-1, 1), LATER),
        (lambda: along_the_tokens(nn.Conv1d(32, 32, 3, padding=1)), LATER),
        (lambda: lambda y: y.unflatten(1, (-1, 2)).mean(2).repeat_interleave(2, 1), LATER),
        (lambda: lambda y: y.cumsum(0), ROW),
        (lambda: lambda y: y.flip(0).cumsum(0).flip(0), ROW),
        (lambda: lambda y: y.cumsum(1), ""),
        (lambda: along_the_tokens(nn.Sequential(nn.ZeroPad1d((2, 0)), nn.Conv1d(32, 32, 3))), ""),
        (lambda: lambda y: y * random.random() + torch.randn_like(y), ""),
        (lambda: lambda y: y + torch.randn(y.shape, generator=ITS_OWN), ""),
        (lambda: experts, ""),
    ],
)
def test_a_leak_is_found_and_a_sound_edit_is_not_accused(make, leak, precision):
    assert find_leak(with_mixer(make()), 16, on_cpu(precision)) == leak


def test_a_faint_leak_is_found_in_fp32():
    assert find_leak(with_mixer(lambda y: y + y.roll(-1, 1) / 100, QWEN), 16, on_cpu("fp32"))


@pytest.fixture
def flags():
    return [*SLIGHT, "--data", write_story(), "--steps", 4, "--edit", "idea.py"]


def test_batch_norm_is_found_although_it_leaks_only_in_training(flags):
    Path("idea.py").write_text("""
from torch import nn
def edit(model):
    model.norm = nn.BatchNorm1d(32)
    model.tok_emb.register_forward_hook(lambda layer, args, y: model.norm(y.mT).mT)
""")
    assert "CAN CHEAT" in call(TUNED, *flags, "--out", "run").ok().out


def test_a_leak_that_starts_at_zero_is_found_and_gets_no_verdict(flags):
    Path("idea.py").write_text("""
import torch
def edit(model):
    model.gate = torch.nn.Parameter(torch.zeros(32))
    model.tok_emb.register_forward_hook(lambda layer, args, y: y + model.gate * y.roll(-1, 1))
""")
    out = call(TUNED, *flags, "--eval-every", 2, "--out", "idea").ok().out
    assert out.index("step 0/4") < out.index("CAN CHEAT") < out.index("step 4/4: validation")
    assert out.count("CAN CHEAT") == 2 and read_summary(Path("idea"))["leak"] == LATER
    for seed in (1, 2):
        assert "CHEAT" not in call(TUNED, *flags[:-2], "--seed", seed, "--out", seed).ok().out
    assert "gets no verdict" in call(SCRIPTS / "plot_runs.py", 1, 2, "idea").ok().out


def test_the_check_does_not_disturb_training(flags, monkeypatch):
    Path("idea.py").write_text("""
import random, torch
def edit(model):
    random.seed(0)
    model.register_buffer("in_place", torch.zeros(()))
    model.register_buffer("replaced", torch.zeros(()))
    model.plain = 0
    def count(layer, args, y):
        model.in_place.add_(1)
        model.replaced, model.plain = model.replaced + 1, model.plain + 1
        passes = model.in_place + model.replaced + model.plain
        return y * (1 + passes / 100 + random.random() + torch.rand(()))
    model.tok_emb.register_forward_hook(count)
""")
    flags += ["--dropout", 0.1, "--eval-every", 1]
    assert "CHEAT" not in call(TUNED, *flags, "--out", "checked").ok().out
    monkeypatch.setattr(runlog, "find_leak", lambda *args: "")
    call(TUNED, *flags, "--out", "unchecked").ok()
    assert_same_run("checked", "unchecked")


@pytest.mark.slow
def test_the_check_runs_on_an_accelerator(flags):
    Path("idea.py").write_text("def edit(model): model.final_norm.forward = lambda x: x")
    there = [TUNED, *flags, "--steps", 1, "--device", "auto", "--precision", "auto"]
    out = on_stand_in("RTX 4090", there).ok().out
    assert "final_norm" in out and "CHEAT" not in out
