"""The chunked loss and its tuned kernels, against fp64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from bench.climbing.described_step import AsOnCuda
from common.config import Speedups
from common.kernels import loss_fp32
from common.kernels.loss_tiles import CPU_TILE, tiled_cross_entropy
from common.kernels.onednn import onednn_available, onednn_mm
from common.loss import GPU_CHUNK_TOKENS, ChunkedLoss, chunked_cross_entropy
from common.measure.audit import Audit
from common.measure.counts import StepCounter
from helpers import SMALL, on_cpu, random_weights, relative_error, sped_up


def against_fp64(
    hidden, weight, targets, vocab, name, scale=1.0, form=tiled_cross_entropy, **options
):
    """Relative errors of the loss and both gradients, given inputs rounded as autocast does."""
    precision = on_cpu(name)
    exact = [t.to(precision.dtype).double().requires_grad_() for t in (hidden, weight)]
    reference = F.cross_entropy(exact[0] @ exact[1][:vocab].T, targets)
    reference.backward()
    ours = [t.clone().requires_grad_() for t in (hidden, weight)]
    with precision.autocast():
        loss = form(*ours, targets, vocab, **options)
    (loss * scale).backward()
    assert loss.dtype == torch.float32
    gradients = [relative_error(a.grad / scale, b.grad) for a, b in zip(ours, exact, strict=True)]
    return max(relative_error(loss, reference), *gradients)


@pytest.mark.parametrize("rows", [1, 7, 64, 512])
@pytest.mark.parametrize(
    ("name", "scale", "limit"), [("fp32", 1, 1e-5), ("bf16", 1, 1e-2), ("fp16", 65536, 2e-3)]
)
@pytest.mark.parametrize("form", [chunked_cross_entropy, tiled_cross_entropy])
def test_chunked_loss_against_fp64(name, scale, limit, rows, form):
    hidden, weight, targets = torch.randn(50, 16), torch.randn(320, 16) / 4, torch.arange(50) * 6
    assert against_fp64(hidden, weight, targets, 301, name, scale, form, chunk_tokens=rows) < limit


@pytest.mark.parametrize("size", [1, 30, 1e4, 1e15])  # from 30, exp overflows at the first try
@pytest.mark.parametrize(
    "kernel",
    [tiled_cross_entropy, *(partial(loss_fp32.fp32_cross_entropy, one_tile=n) for n in (0, 1))],
    ids=["any precision", "fp32 in tiles", "fp32 in one tile"],
)
def test_the_kernels_equal_the_lessons_loss(kernel, size, monkeypatch):
    monkeypatch.setattr(loss_fp32, "FEWEST_LOGITS", 5000 * 100)
    start, targets = (torch.randn(301, 8) * size, torch.randn(5056, 8)), torch.arange(301) * 16
    results = []
    for form, dtype in ((kernel, torch.float32), (chunked_cross_entropy, torch.float64)):
        hidden, weight = (t.to(dtype, copy=True).requires_grad_() for t in start)
        loss = form(hidden, weight, targets, 5000)
        results.append([loss, *torch.autograd.grad(loss / 3, [hidden, weight])])
    assert all(relative_error(a, b) < 1e-4 for a, b in zip(*results, strict=True))


@pytest.mark.parametrize("name", ["fp32", "fp16"])
def test_a_model_with_the_tuned_loss_ignores_targets_of_minus_100(name):
    weights, (inputs, targets) = random_weights(), torch.randint(257, (2, 3, 16))
    targets[:, :11] = -100
    results = []
    for on in (Speedups(chunked_loss=True), Speedups()):
        model = sped_up(SMALL, weights, on, on_cpu(name))
        with on_cpu(name).autocast():
            loss = model(inputs, targets)
        results.append(
            [loss, *torch.autograd.grad(loss, [model.tok_emb.weight, model.out_head.weight])]
        )
    assert all(relative_error(a, b) < 5e-3 for a, b in zip(*results, strict=True))


def test_the_lessons_loss_ignores_targets_of_minus_100_and_does_less_without_gradients():
    hidden, weight = (torch.randn(n, 8, dtype=torch.float64, requires_grad=True) for n in (9, 20))
    targets = torch.tensor([-100, -100, -100, -100, 0, 19, -100, 3, 3])
    ours, theirs = partial(chunked_cross_entropy, chunk_tokens=4), F.cross_entropy
    torch.testing.assert_close(ours(hidden, weight, targets), theirs(hidden @ weight.T, targets))
    assert torch.autograd.gradcheck(ours, (hidden, weight, targets))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        ours(hidden, weight, targets)
    assert counter.get_total_flops() == 2 * 9 * 8 * 20


@pytest.mark.skipif(not onednn_available(), reason="this build of torch has no oneDNN")
def test_chunked_loss_through_onednn_at_the_real_vocabulary():
    hidden, weight, targets = torch.randn(70, 16), torch.randn(50304, 16), torch.arange(70) * 700
    assert against_fp64(hidden, weight, targets, 50257, "fp32", matmul=onednn_mm) < 1e-5


@pytest.mark.parametrize(("spread", "offset"), [(1, 0), (1, -96), (32, 0)])
def test_the_bf16_kernel_with_moderate_shifted_and_scattered_logits(spread, offset):
    """GPT-2's logits lie near -100. These are exact in bf16, so only our own rounding shows."""
    hidden, weight = (
        torch.randint(-1, 2, (64, 9)) * 1.0,
        torch.randint(-2, 3, (9000, 9)) * spread / 2,
    )
    hidden[:, 0], weight[:, 0] = 1, weight[:, 0] + offset
    error = partial(against_fp64, hidden, weight, torch.arange(64) * 140, 8990, "bf16")
    assert error() < 2 * error(form=chunked_cross_entropy) < 0.06


def test_a_tile_may_hold_nothing_but_padding():
    hidden, weight = torch.randn(9, 8), torch.randn(CPU_TILE + 16, 8)
    assert against_fp64(hidden, weight, torch.arange(9), CPU_TILE - 6, "fp32") < 1e-5


@pytest.mark.parametrize("size", [1e2, 1e4, 1e15])
def test_chunked_loss_with_extreme_logits(size):
    hidden, weight = torch.randn(40, 8) * size, torch.randn(100, 8)
    assert against_fp64(hidden, weight, torch.arange(40), 100, "fp32", chunk_tokens=16) < 1e-4


@pytest.mark.parametrize(
    ("form", "spread", "limit"), [(tiled_cross_entropy, 1, 0.01), (chunked_cross_entropy, 3, 0.005)]
)
def test_fp16_keeps_the_gradients_of_unlikely_tokens(form, spread, limit):
    """At a spread of 3, most probabilities are below 1e-10. The logits are exact in fp16."""
    hidden = torch.randint(-2, 3, (8, 8)) * spread / 2
    weight = (torch.randint(-8, 9, (50257, 8)) / 4).requires_grad_()
    exact = weight.detach().double().requires_grad_()
    F.cross_entropy(hidden.double() @ exact.T, torch.arange(8)).backward()
    with on_cpu("fp16").autocast(), Audit() as audit:
        form(hidden, weight, torch.arange(8), 50257).backward()
    by_row = (weight.grad - exact.grad).norm(dim=1) / exact.grad.norm(dim=1)
    assert by_row.quantile(0.99) < limit and audit.shares() == {"fp16": 1.0}


@pytest.mark.parametrize("form", [chunked_cross_entropy, tiled_cross_entropy])
def test_fp16_does_not_overflow_when_every_target_is_the_same(form):
    hidden, weight = torch.full((512, 8), 200.0), torch.randn(64, 8) / 1000
    targets = torch.zeros(512).long()
    assert against_fp64(hidden, weight, targets, 64, "fp16", 1, form, chunk_tokens=512) < 5e-3


def test_an_overflow_in_the_fp16_loss_reaches_the_scaler():
    hidden, weight = torch.full((4, 8), 300.0), torch.full((9, 8), 300.0, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 1.0), torch.amp.GradScaler("cpu", 4.0)
    with on_cpu("fp16").autocast():
        scaler.scale(chunked_cross_entropy(hidden, weight, torch.arange(4))).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2 and weight.eq(300).all()


def test_the_full_logits_are_never_made():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, weight = torch.randn(2048, 8, requires_grad=True), torch.randn(1000, 8)
    with Largest() as largest:
        chunked_cross_entropy(hidden, weight, torch.zeros(2048).long(), 1000).backward()
    assert 0 < largest.size <= 2048 * 1000 / 8


def kernels_of_the_loss(dtype, tokens, frozen=False):
    hidden = torch.empty(tokens, 768, device="meta", requires_grad=True)
    weight = torch.empty(50304, 768, device="meta", requires_grad=not frozen)
    targets = torch.empty(tokens, dtype=torch.int64, device="meta")
    options = 50257, GPU_CHUNK_TOKENS, dtype, True, torch.mm
    with StepCounter("meta") as counter, AsOnCuda(autocast=None):
        ChunkedLoss.apply(hidden, weight, targets, *options).backward()
    return counter.kernels


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 16), (torch.float16, 28)])
def test_the_loss_moves_few_bytes_for_each_logit(dtype, most):
    moved = sum(k.bytes_moved for k in kernels_of_the_loss(dtype, 32768) if not k.flops)
    assert 4 < moved / (32768 * 50304) <= most


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_frozen_head_takes_two_matmuls(dtype):
    for frozen, matmuls in ((True, 2), (False, 3)):
        assert sum(bool(k.flops) for k in kernels_of_the_loss(dtype, 64, frozen)) == matmuls


LOSSES = [chunked_cross_entropy, tiled_cross_entropy, loss_fp32.fp32_cross_entropy]


@pytest.mark.parametrize("form", LOSSES)
def test_backward_can_be_called_twice_on_a_retained_graph(form):
    hidden, weight = (torch.randn(n, 8, requires_grad=True) for n in (9, 20))
    wanted = torch.autograd.grad(F.cross_entropy(hidden @ weight.T, torch.arange(9)), weight)[0]
    loss = form(hidden, weight, torch.arange(9), 20)
    loss.backward(retain_graph=True)
    (loss * 3).backward(retain_graph=True)
    (loss / 2).backward()
    torch.testing.assert_close(weight.grad, 4.5 * wanted)


@pytest.mark.parametrize("form", LOSSES)
def test_a_second_derivative_is_refused(form):
    hidden, weight = (torch.randn(n, 8, requires_grad=True) for n in (9, 20))
    with pytest.raises(RuntimeError, match="--no-chunked-loss"):
        torch.autograd.grad(form(hidden, weight, torch.arange(9), 20), hidden, create_graph=True)
