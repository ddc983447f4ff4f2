"""The fast layers, the chunked loss and Muon, against plain references."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from common.config import Speedups
from common.kernels.onednn import onednn_available, onednn_mm
from common.layers import FastDropout
from common.loss import CPU_TILE, chunked_cross_entropy
from common.model import model_from_weights
from common.muon import Muon, orthogonalize
from helpers import SMALL, on_cpu, random_weights, relative_error, working_device

SWITCHES = ["mask_on_the_fly", "native_layers", "fused_attention", "pad_vocab", "chunked_loss"]
SWITCHES += ["recompute_gelu", "activation_checkpointing"] + ["onednn"] * onednn_available()
FAST = Speedups(**dict.fromkeys(SWITCHES, True))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("switches", [[name] for name in SWITCHES] + [SWITCHES], ids="+".join)
def test_fast_layers_equal_hand_written_ones_in_fp64(switches, tied):
    cfg = replace(SMALL, qkv_bias=tied, tie_head=tied)
    weights = random_weights(cfg)
    plain = model_from_weights(cfg, {k: v.double() for k, v in weights.items()}, Speedups())
    fast = model_from_weights(cfg, weights, Speedups(**dict.fromkeys(switches, True)))
    inputs, targets = torch.randint(257, (2, 3, 16))
    assert relative_error(fast(inputs), plain(inputs)) < 1e-5
    plain(inputs, targets).backward()
    fast(inputs, targets).backward()
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        assert relative_error(ours.grad[: len(theirs)], theirs.grad) < 1e-4
        assert not ours.grad[len(theirs) :].any()  # padding


def against_fp64(hidden, weight, targets, vocab, name, scale=1.0, **options):
    """Relative errors of the loss and both gradients, given inputs rounded as autocast does."""
    precision = on_cpu(name)
    exact = [t.to(precision.dtype).double().requires_grad_() for t in (hidden, weight)]
    reference = F.cross_entropy(exact[0] @ exact[1][:vocab].T, targets)
    reference.backward()
    ours = [t.clone().requires_grad_() for t in (hidden, weight)]
    with precision.autocast():
        loss = chunked_cross_entropy(*ours, targets, vocab, **options)
    (loss * scale).backward()
    assert loss.dtype == torch.float32
    gradients = [relative_error(a.grad / scale, b.grad) for a, b in zip(ours, exact, strict=True)]
    return max(relative_error(loss, reference), *gradients)


@pytest.mark.parametrize("rows", [1, 7, 64, 512])
@pytest.mark.parametrize(
    ("name", "scale", "limit"), [("fp32", 1, 1e-5), ("bf16", 1, 1e-2), ("fp16", 65536, 2e-3)]
)
def test_chunked_loss_against_fp64(name, scale, limit, rows):
    hidden, weight, targets = torch.randn(50, 16), torch.randn(320, 16) / 4, torch.arange(50) * 6
    assert against_fp64(hidden, weight, targets, 301, name, scale, chunk_tokens=rows) < limit


@pytest.mark.skipif(not onednn_available(), reason="this build of torch has no oneDNN")
def test_chunked_loss_through_onednn_at_the_real_vocabulary():
    hidden, weight, targets = torch.randn(70, 16), torch.randn(50304, 16), torch.arange(70) * 700
    assert against_fp64(hidden, weight, targets, 50257, "fp32", matmul=onednn_mm) < 1e-5


def test_a_tile_may_hold_nothing_but_padding():
    hidden, weight = torch.randn(9, 8), torch.randn(CPU_TILE + 16, 8)
    assert against_fp64(hidden, weight, torch.arange(9), CPU_TILE - 6, "fp32") < 1e-5


@pytest.mark.parametrize("size", [1e2, 1e4, 1e15])
def test_chunked_loss_with_extreme_logits(size):
    hidden, weight = torch.randn(40, 8) * size, torch.randn(100, 8)
    assert against_fp64(hidden, weight, torch.arange(40), 100, "fp32", chunk_tokens=16) < 1e-4


def test_fp16_keeps_the_gradients_of_unlikely_tokens():
    hidden, weight = torch.randn(8, 8), torch.randn(50257, 8, requires_grad=True)
    exact = weight.detach().half().double().requires_grad_()
    F.cross_entropy(hidden.half().double() @ exact.T, torch.arange(8)).backward()
    with on_cpu("fp16").autocast():
        chunked_cross_entropy(hidden, weight, torch.arange(8), 50257).backward()
    by_row = (weight.grad - exact.grad).norm(dim=1) / exact.grad.norm(dim=1)
    assert by_row.quantile(0.99) < 0.01


def test_fp16_does_not_overflow_when_every_target_is_the_same():
    hidden, weight = torch.full((512, 8), 200.0), torch.randn(64, 8) / 1000
    assert against_fp64(hidden, weight, torch.zeros(512).long(), 64, "fp16") < 5e-3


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
    assert largest.size == 256 * 1000


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_fast_dropout_is_unbiased_in_every_quarter_of_a_draw(rate):
    dropped = FastDropout(rate)(torch.ones(100_000, 4))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert dropped.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert (torch.corrcoef(dropped.T) - torch.eye(4)).abs().max() < 0.02


@pytest.mark.parametrize("device", ["cpu", "mps", "cuda"])
def test_attention_dropout_applies_in_training_and_never_in_evaluation(device):
    device = working_device(device)
    speedups = Speedups(fused_attention=True, fast_dropout=device.type == "cpu")
    model = model_from_weights(replace(SMALL, drop_rate=0.5), random_weights(), speedups).to(device)
    attention, x = model.trf_blocks[0].att, torch.randn(1, 16, 32, device=device)
    assert not torch.equal(attention(x), attention(x))
    attention.eval()
    assert torch.equal(attention(x), attention(x))


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("name", ["bf16", "fp16", "fp8"])
def test_model_and_loss_compile_as_one_graph_once(name, chunked):
    torch.compiler.reset()
    graphs, precision = [], on_cpu(name)
    speedups = replace(FAST, chunked_loss=chunked, onednn=False)
    model = model_from_weights(replace(SMALL, n_layers=1), random_weights(), speedups, precision)
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for inputs, targets in torch.randint(257, (3, 2, 2, 16)):
        with precision.autocast():
            loss = compiled(inputs, targets)
            assert loss.item() == pytest.approx(model(inputs, targets).item(), rel=1e-3)
        loss.backward()
    assert len(graphs) == 1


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
