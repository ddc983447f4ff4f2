"""Each speed-up, in its simple and its tuned form, against the plain model."""

import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from bench.live_tensors import LiveTensors
from common import faster
from common.config import Speedups
from common.edits.report import speedups_in
from common.edits.stock import why_edited
from common.flags.options import flag
from common.kernels.onednn import onednn_available
from common.model import KVCache
from common.run.runlog import Run
from helpers import (
    QWEN,
    ROOT,
    SLIGHT,
    SMALL,
    TUNED,
    call,
    losses,
    on_cpu,
    random_weights,
    relative_error,
    sped_up,
    working_device,
)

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
def test_the_whole_model_compiles_as_one_graph_once(name, chunked, arch):
    torch.compiler.reset()
    graphs, precision = [], on_cpu(name)
    speedups = replace(FAST, chunked_loss=chunked, onednn=False, recompute_gelu=False, compile=True)
    cfg = replace(SMALL, n_layers=1, arch=arch)
    model = sped_up(cfg, random_weights(cfg), replace(speedups, tuned_kernels=False), precision)
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for inputs, targets in torch.randint(257, (3, 2, 2, 16)):
        with precision.autocast():
            loss = compiled(inputs, targets)
            assert loss.item() == pytest.approx(model(inputs, targets).item(), rel=1e-3)
        loss.backward()
    assert len(graphs) == 1


def test_all_blocks_share_one_compiled_graph(monkeypatch):
    torch.compiler.reset()
    graphs, cfg = [], replace(SMALL, n_layers=3)
    counted = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", counted)
    on = replace(FAST, onednn=False, recompute_gelu=False, activation_checkpointing=False)
    on, weights = replace(on, compile=True, tuned_kernels=False), random_weights(cfg)
    model = sped_up(cfg, weights, on, on_cpu("fp32"))
    faster.compile_blocks(model)
    for inputs, targets in torch.randint(257, (2, 2, 2, 16)):
        wanted = sped_up(cfg, weights, Speedups())(inputs, targets)
        torch.testing.assert_close(model(inputs, targets), wanted)
    assert len(graphs) == 2 and not why_edited(model)  # a block, and a chunk of the loss


@pytest.mark.parametrize("script", [TUNED, ROOT / "tests" / "released" / "0.4" / TUNED.name])
def test_a_readers_own_loss_runs_and_is_named(script):
    mine = "def mine(x, w, y, size):\n    return (x @ w.T).sum() * 0 + 7\n\n\ndef train("
    call_of_it = r"chunk_loss\(model.*", "chunk_loss(model, compute=mine)"
    Path("copy.py").write_text(re.sub(*call_of_it, script.read_text()).replace("def train(", mine))
    out = call(Path("copy.py").resolve(), *SLIGHT, "--steps", 2, "--out", "run").ok().out
    assert losses("run") == [7, 7] and "mine in copy.py" in out


@pytest.mark.every_cpu
@pytest.mark.parametrize("recipe", ["book", "modern"])
@pytest.mark.parametrize("tuned", [True, False])
def test_the_report_names_the_kernels_that_a_step_runs(monkeypatch, processor, recipe, tuned):
    called, steps, end_step = set(), Run.steps, Run.end_step

    def traced(run):
        for step in steps(run):
            sys.setprofile(lambda frame, *_: called.add(frame.f_code))
            yield step

    monkeypatch.setattr(Run, "steps", traced)
    monkeypatch.setattr(Run, "end_step", lambda *a: sys.setprofile(None) or end_step(*a))
    flags = ["--recipe", recipe, "--steps", 1, flag("tuned_kernels", tuned)]
    out = call(TUNED, *SLIGHT, "--precision", "auto", *flags).ok().out
    files = {Path(code.co_filename) for code in called}
    functions = re.findall(r"^Runs .*: (\w+) in", out, re.MULTILINE)
    assert functions and set(functions) <= {code.co_name for code in called}
    ran = {file.name for file in files if file.parent == ROOT / "common" / "kernels"}
    named = set(re.findall(r"in kernels/(\w+\.py)", out))
    assert bool(ran) == tuned and named <= ran <= named | {"loss_tiles.py"}  # which has helpers
    assert tuned or ("in loss.py" in out and ROOT / "common" / "loss.py" in files)


def test_an_edited_cache_does_not_reach_training_through_a_shared_opening(monkeypatch):
    monkeypatch.setattr(KVCache, "extend", lambda cache, keys, values: (keys, 0 * values))
    weights, tokens = random_weights(), torch.arange(16).repeat(8, 1)
    shared, plain = (sped_up(SMALL, weights, Speedups(share_prefix=on)) for on in (True, False))
    assert shared(tokens, tokens) == plain(tokens, tokens)
