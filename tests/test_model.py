"""The fast layers, the chunked loss and Muon, against plain references."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from bench.live_tensors import LiveTensors
from common.config import Speedups
from common.kernels import loss_fp32
from common.kernels.apply import speedups_in
from common.kernels.attention import blockwise_attend
from common.kernels.dropout import draw_mask, fast_dropout
from common.kernels.loss_tiles import CPU_TILE, tiled_cross_entropy
from common.kernels.onednn import onednn_available, onednn_mm
from common.loss import chunked_cross_entropy
from common.measure.audit import Audit
from common.measure.cards import find_card
from common.model import KVCache, MultiHeadAttention, future
from common.muon import Muon, orthogonalize
from common.precision import choose_precision
from helpers import QWEN, SMALL, on_cpu, random_weights, relative_error, sped_up, working_device

SWITCHES = ["mask_on_the_fly", "native_layers", "fused_attention", "pad_vocab", "chunked_loss"]
SWITCHES += ["recompute_gelu", "activation_checkpointing"] + ["onednn"] * onednn_available()
FAST = Speedups(**dict.fromkeys(SWITCHES, True))


@pytest.mark.slow
@pytest.mark.parametrize("tuned", [None, on_cpu("fp32")], ids=["simple", "tuned"])
@pytest.mark.parametrize(
    "cfg",
    [SMALL, replace(SMALL, qkv_bias=True, tie_head=True), QWEN],
    ids=["gpt2", "tied", "qwen3"],
)
@pytest.mark.parametrize("switches", [[name] for name in SWITCHES] + [SWITCHES], ids="+".join)
def test_fast_layers_equal_hand_written_ones_in_fp64(switches, cfg, tuned):
    weights = random_weights(cfg)
    plain = sped_up(cfg, {k: v.double() for k, v in weights.items()}, Speedups())
    fast = sped_up(cfg, weights, Speedups(**dict.fromkeys(switches, True)), tuned)
    assert speedups_in(fast) - {""} == set(switches) - (
        {"recompute_gelu"} if cfg is QWEN else set()
    )
    inputs, targets = torch.randint(257, (2, 3, 16))
    assert relative_error(fast(inputs), plain(inputs)) < 1e-5
    plain(inputs, targets).backward()
    fast(inputs, targets).backward()
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        assert relative_error(ours.grad[: len(theirs)], theirs.grad) < 1e-4
        assert not ours.grad[len(theirs) :].any()  # padding


@pytest.mark.parametrize("tuned", [None, on_cpu("fp32")], ids=["simple", "tuned"])
@pytest.mark.parametrize(
    "switch",
    [
        "native_layers",
        "fused_attention",
        "chunked_loss",
        "recompute_gelu",
        "activation_checkpointing",
    ],
)
def test_each_speed_up_that_should_keep_less_for_backward_does(switch, tuned):
    cfg = replace(SMALL, context_length=128)
    inputs, kept = torch.randint(257, (8, 128)), []
    for on in (Speedups(), Speedups(**{switch: True})):
        model = sped_up(cfg, random_weights(cfg), on, tuned)
        with LiveTensors() as live:
            loss = model(inputs, inputs)
        kept.append(live.total)
        loss.backward()
    assert kept[1] < 0.95 * kept[0]


@pytest.mark.parametrize("rate", [0.0, 0.25])
def test_blockwise_attention_equals_the_plain_one_with_the_same_mask(rate):
    qkv = torch.randn(3, 2, 2, 300, 8, dtype=torch.float64, requires_grad=True)
    layer = MultiHeadAttention(replace(SMALL, drop_rate=rate))
    torch.manual_seed(1)
    ours = blockwise_attend(layer, *qkv)
    torch.manual_seed(1)
    keep, factor = draw_mask((2, 2, 300, 300), rate, qkv.device) if rate else (1, 1)
    scores = (qkv[0] @ qkv[1].mT / 8**0.5).masked_fill(future(300), -torch.inf)
    plain, push = (scores.softmax(-1) * keep * factor) @ qkv[2], torch.randn_like(ours)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, qkv, push)[0] for y in (ours, plain)))


@pytest.mark.parametrize("cfg", [SMALL, QWEN], ids=["gpt2", "qwen3"])
@pytest.mark.parametrize("speedups", [Speedups(), FAST], ids=["plain", "fast"])
def test_several_tokens_can_be_appended_to_a_cache(cfg, speedups):
    model = sped_up(cfg, random_weights(cfg), speedups, on_cpu("fp32")).eval()
    tokens, caches = torch.randint(257, (2, 16)), [KVCache(16), KVCache(16)]
    with torch.no_grad():
        parts = [model.hidden(part, caches) for part in tokens.split([5, 1, 7, 3], dim=1)]
        torch.testing.assert_close(torch.cat(parts, 1), model.hidden(tokens))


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
@pytest.mark.parametrize("kernel", [tiled_cross_entropy, loss_fp32.fp32_cross_entropy])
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


def test_muon_in_fp16_is_nearer_to_fp64_than_in_bf16():
    gradient = 1e-9 * torch.randn(48, 16) * torch.logspace(0, -2, 16)
    exact = orthogonalize(gradient.double() * 1e9, torch.float64)
    half, brain = (orthogonalize(gradient * 1e3, d) for d in (torch.float16, torch.bfloat16))
    assert relative_error(half, exact) < min(0.02, relative_error(brain, exact))


def test_rope_from_the_table_equals_rope_computed():
    weights, tokens = random_weights(QWEN), torch.randint(257, (2, 20))
    plain = sped_up(QWEN, weights, Speedups())
    tabled = sped_up(QWEN, weights, Speedups(compile=True), choose_precision(find_card("A100")))
    assert "heads" in vars(tabled.trf_blocks[0].att) and tabled.weights().keys() == weights.keys()
    for length in (16, 20):  # the table has 16 rows
        torch.testing.assert_close(tabled(tokens[:, :length]), plain(tokens[:, :length]))


def test_only_training_may_use_cudnns_attention(monkeypatch):
    allowed, attention = [], F.scaled_dot_product_attention

    def spy(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*args, **kwargs)

    model = sped_up(SMALL, random_weights())
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    for training in (True, False):
        model.train(training)(torch.randint(257, (1, 4)))
    assert allowed == [True, True, False, False]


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


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_fast_dropout_is_unbiased_in_every_quarter_of_a_draw(rate):
    dropped = fast_dropout(nn.Dropout(rate), torch.ones(100_000, 4))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert dropped.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert (torch.corrcoef(dropped.T) - torch.eye(4)).abs().max() < 0.02


@pytest.mark.parametrize("device", ["cpu", "mps", "cuda"])
def test_attention_dropout_applies_in_training_and_never_in_evaluation(device):
    device = working_device(device)
    speedups = Speedups(fused_attention=True, fast_dropout=device.type == "cpu")
    model = sped_up(replace(SMALL, drop_rate=0.5), random_weights(), speedups).to(device)
    attention, x = model.trf_blocks[0].att, torch.randn(1, 16, 32, device=device)
    assert not torch.equal(attention(x), attention(x))
    attention.eval()
    assert torch.equal(attention(x), attention(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "chunked", "arch"),
    [
        ("bf16", False, "gpt2"),
        ("bf16", True, "qwen3"),
        ("fp16", True, "gpt2"),
        ("fp8", False, "qwen3"),
    ],
)
def test_model_and_loss_compile_as_one_graph_once(name, chunked, arch):
    torch.compiler.reset()
    graphs, precision = [], on_cpu(name)
    speedups = replace(FAST, chunked_loss=chunked, onednn=False, recompute_gelu=False, compile=True)
    cfg = replace(SMALL, n_layers=1, arch=arch)
    model = sped_up(cfg, random_weights(cfg), speedups, precision)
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
