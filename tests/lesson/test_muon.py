"""Muon, against torch's Muon and against singular values."""

import copy

import pytest
import torch

from common.muon import Muon, orthogonalize
from helpers import relative_error


def test_muon_in_fp16_is_nearer_to_fp64_than_in_bf16():
    gradient = 1e-9 * torch.randn(48, 16) * torch.logspace(0, -2, 16)
    exact = orthogonalize(gradient.double() * 1e9, torch.float64)
    half, brain = (orthogonalize(gradient * 1e3, d) for d in (torch.float16, torch.bfloat16))
    assert relative_error(half, exact) < min(0.02, relative_error(brain, exact))


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalize_evens_out_the_singular_values(shape):
    matrix = torch.randn(shape) * torch.logspace(0, -1, shape[1])
    u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
    in_its_basis = u.T @ orthogonalize(matrix, torch.float32) @ vt.T
    assert in_its_basis.diag().min() > 0.65 and in_its_basis.diag().max() < 1.25
    assert (in_its_basis - in_its_basis.diag().diag()).abs().max() < 1e-3  # bf16 would fail this


def test_muon_follows_torchs_muon_and_adamw():
    initial = [torch.randn(24, 16), torch.randn(16)]
    ours, theirs = ([t.clone().requires_grad_() for t in initial] for _ in range(2))
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        Muon([{"params": ours[:1], "muon": True}, {"params": ours[1:]}], torch.float32, **options),
        torch.optim.Muon(theirs[:1], adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(theirs[1:], **options),
    ]
    for _ in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert relative_error(ours[0] - initial[0], theirs[0] - initial[0]) < 0.03  # theirs is bf16
    assert torch.equal(ours[1], theirs[1])


def test_muon_given_plain_parameters_is_muon_for_the_matrices():
    matrix, vector = torch.zeros(16, 16, requires_grad=True), torch.zeros(16, requires_grad=True)
    matrix.grad, vector.grad = torch.logspace(0, -1, 16).diag() + 0.001, torch.randn(16)
    Muon([matrix, vector], lr=1.0, weight_decay=0).step()
    assert torch.linalg.cond(matrix.detach()) < 2  # AdamW would give all -1
    torch.testing.assert_close(vector.detach(), -vector.grad.sign())


def test_muon_under_a_loss_scale_skips_an_overflow_and_otherwise_takes_the_same_steps():
    start, pushes = torch.randn(8, 8), torch.randn(3, 8, 8)
    ends = []
    for scaled in (False, True):
        matrix = start.clone().requires_grad_()
        optimizer = Muon([matrix], lr=0.1, fused=True)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        for push in [pushes[0], *[pushes[0] * torch.inf] * scaled, *pushes[1:]]:
            scaler.scale((matrix * push).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        ends.append(matrix.detach())
    torch.testing.assert_close(*ends)


def test_a_deep_copy_of_muon_takes_the_same_next_step():
    original = Muon([torch.randn(8, 8, requires_grad=True)], torch.bfloat16, lr=0.1)
    [matrix] = original.param_groups[0]["params"]
    matrix.grad = torch.randn(8, 8)
    original.step()
    duplicate = copy.deepcopy(original)
    [its_matrix] = duplicate.param_groups[0]["params"]
    matrix.grad = its_matrix.grad = torch.randn(8, 8)
    original.step()
    assert not torch.equal(its_matrix, matrix)
    duplicate.step()
    assert torch.equal(its_matrix, matrix)
