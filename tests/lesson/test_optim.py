"""The schedule, clipping and the optimizer's groups, against torch's own and the manual's table."""

from dataclasses import replace

import pytest
import torch

from common.model import GPTModel
from common.optim import build_optimizer, clip_gradients, learning_rate
from helpers import SMALL, on_cpu, run_settings


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1]),
        ("cosine", [0.5, 1, 1, 0.8682, 0.55, 0.2318, 0.1]),
        ("linear", [0.5, 1, 1, 0.94375, 0.6625, 0.38125, 0.1]),
    ],
)
def test_the_rate_warms_up_and_decays(schedule, shares):
    cfg = run_settings(steps=7, warmup_steps=2, lr=1.0, schedule=schedule)
    assert [learning_rate(step, cfg) for step in range(1, 8)] == pytest.approx(shares, abs=1e-4)


@pytest.mark.parametrize("limit", [0, 0.5, 1e6])
def test_clipping_is_torchs(limit):
    ours, theirs = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        a.grad = torch.randn_like(a)
        b.grad = a.grad.clone()
    expected = torch.nn.utils.clip_grad_norm_(theirs.parameters(), limit or 1e9)
    torch.testing.assert_close(
        (clip_gradients(ours, limit), ours.weight.grad), (expected, theirs.weight.grad)
    )


@pytest.mark.parametrize(
    ("recipe", "betas", "decays_gains"),
    [("book", (0.9, 0.999), True), ("tuned", (0.9, 0.95), False), ("modern", (0.8, 0.95), False)],
)
def test_each_recipe_has_the_manuals_betas_and_decay(recipe, betas, decays_gains):
    model = GPTModel(SMALL)
    optimizer = build_optimizer(model, run_settings(recipe=recipe, lr=1.0), on_cpu("fp32"))
    before = model.tok_emb.weight.detach().clone()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()  # with no gradient, only the decay acts
    assert {group["betas"] for group in optimizer.param_groups} == {betas}
    assert model.final_norm.weight[0].item() == pytest.approx(0.9 if decays_gains else 1)
    torch.testing.assert_close(model.tok_emb.weight.detach(), 0.9 * before)


@pytest.mark.parametrize("name", ["fp32", "fp16"])
def test_muon_takes_only_the_blocks_matrices_and_multiplies_in_the_native_format(name):
    model, precision = GPTModel(SMALL), replace(on_cpu(name), emulated=False)
    optimizer = build_optimizer(model, run_settings(optimizer="muon"), precision)
    [group] = [group for group in optimizer.param_groups if group.get("muon")]
    assert set(group["params"]) == {p for p in model.trf_blocks.parameters() if p.ndim == 2}
    assert optimizer.dtype == precision.dtype
