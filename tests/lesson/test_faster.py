"""Each speed-up, in its simple and its tuned form, against the plain model."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from bench.live_tensors import LiveTensors
from common.config import Speedups
from common.edits.report import speedups_in
from common.kernels.onednn import onednn_available
from common.model import KVCache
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
    assert speedups_in(fast) == set(switches) - ({"recompute_gelu"} if cfg is QWEN else set())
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


@pytest.mark.parametrize("cfg", [SMALL, QWEN], ids=["gpt2", "qwen3"])
@pytest.mark.parametrize("speedups", [Speedups(), FAST], ids=["plain", "fast"])
def test_several_tokens_can_be_appended_to_a_cache(cfg, speedups):
    model = sped_up(cfg, random_weights(cfg), speedups, on_cpu("fp32")).eval()
    tokens, caches = torch.randint(257, (2, 16)), [KVCache(16), KVCache(16)]
    with torch.no_grad():
        parts = [model.hidden(part, caches) for part in tokens.split([5, 1, 7, 3], dim=1)]
        torch.testing.assert_close(torch.cat(parts, 1), model.hidden(tokens))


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
