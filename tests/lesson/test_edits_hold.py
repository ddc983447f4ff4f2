"""No speed-up changes what an edited model computes, and unedited layers keep their speed-ups."""

from dataclasses import fields, replace

import pytest
import torch
import torch.nn.functional as F

import sample_edits
from common import faster, loss, model, qwen3
from common.building.architectures import edits_in, model_with
from common.config import Speedups
from common.edits.report import left_off_rows
from common.edits.stock import stand_in, undo_outdated_swaps
from common.fp8 import Float8Linear, convert_to_fp8
from common.generate import Sampling, generate_tokens
from common.kernels.apply import apply_speedups
from common.kernels.onednn import onednn_available
from helpers import QWEN, SMALL, on_cpu, random_weights, sped_up

LONG = {"gpt2": replace(SMALL, context_length=300), "qwen3": replace(QWEN, context_length=300)}
EVERYTHING = Speedups(**{f.name: True for f in fields(Speedups)})
TUNED = replace(EVERYTHING, compile=False, activation_checkpointing=False, onednn=False)
SETS = [(TUNED, "fp32"), (replace(TUNED, onednn=onednn_available()), "fp32")]
SETS += [(replace(TUNED, activation_checkpointing=True, fast_dropout=False), None)]


def three_steps(cfg, edit, speedups, precision=None, edit_last=False):
    """Each step's loss and gradients, and the buffers at the end."""
    torch.manual_seed(0)
    edited = model_with(cfg, random_weights(cfg))
    if not edit_last:
        edit(edited)
    apply_speedups(edited, speedups, precision and on_cpu(precision))
    if edit_last:
        edit(edited)
        undo_outdated_swaps(edited)
    results, batches = [], torch.randint(257, (3, 2, 2, 300))
    for inputs, targets in batches:
        edited.zero_grad()
        (step_loss := edited(inputs, targets)).backward()
        results.append([step_loss.detach(), *(p.grad[:257] for p in edited.parameters())])
        with torch.no_grad():
            for parameter in edited.parameters():
                parameter -= 0.1 * parameter.grad
    stored = edited.state_dict()
    return [results, [buffer for name, buffer in edited.named_buffers() if name in stored]], edited


def assert_same(ours, plain):
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=3e-6)


@pytest.mark.parametrize("arch", LONG)
@pytest.mark.parametrize("edit", sample_edits.EDITS, ids=lambda edit: edit.__name__)
def test_an_edit_gives_the_same_steps_with_every_speed_up_as_with_none(edit, arch):
    plain, _ = three_steps(LONG[arch], edit, Speedups())
    if edit is not sample_edits.the_head_used_directly:  # which only padding would change
        with pytest.raises((AssertionError, ValueError)):
            assert_same(plain, three_steps(LONG[arch], lambda model: None, Speedups())[0])
    for speedups, precision in SETS:
        fast, edited = three_steps(LONG[arch], edit, speedups, precision)
        if edit is sample_edits.a_block_under_autocast:  # bf16 magnifies each rounding error
            torch.testing.assert_close(fast, plain, rtol=0.05, atol=1e-3)
        else:
            assert_same(fast, plain)
        untouched = edited.trf_blocks[1]
        assert stand_in(untouched.att, "attend") and stand_in(untouched.norm1, "forward")
        only_training = edit is sample_edits.a_hook_on_the_heads_gradient  # as freezing is
        assert bool(edits_in(edited).of_the_model) != only_training


@pytest.mark.parametrize(
    ("arch", "owner", "name", "value"),
    [
        (
            "gpt2",
            model,
            "future_mask",
            lambda n, device=None: torch.ones(n, n).triu(1).bool().roll(1, 0),
        ),
        ("gpt2", model.GELU, "forward", torch.nn.SiLU.forward),
        ("gpt2", model.LayerNorm, "forward", lambda norm, x: x * norm.weight + norm.bias),
        ("gpt2", F, "cross_entropy", lambda logits, targets: logits.square().mean()),
        ("gpt2", torch.nn.Linear, "forward", lambda s, x: F.linear(x, s.weight.tanh(), s.bias)),
        ("qwen3", qwen3, "rotate", lambda x, angles: x * angles[:, :1].cos()),
        ("qwen3", qwen3, "ROPE_BASE", 100.0),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_an_edit_to_what_a_method_calls_holds_too(arch, owner, name, value, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr(model.GELU, "inplace", False, raising=False)
    plain, _ = three_steps(LONG[arch], lambda model: None, Speedups())
    for speedups, precision in SETS:
        fast, edited = three_steps(LONG[arch], lambda model: None, speedups, precision)
        torch.testing.assert_close(fast, plain, rtol=1e-3, atol=1e-5, equal_nan=True)
        assert left_off_rows(edited, set()) and edits_in(edited).code


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (loss, "_push_back", lambda grad, x, w, grad_w, mm: 2 * grad @ w),
        (faster, "native_gelu", lambda gelu, x: x.relu()),
    ],
)
def test_no_tuned_kernel_replaces_a_simple_form_that_was_edited(owner, name, value, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    simple = replace(TUNED, tuned_kernels=False)
    results = [three_steps(LONG["gpt2"], lambda m: None, on, "fp32")[0] for on in (TUNED, simple)]
    assert_same(*results)


def test_an_edit_made_after_the_speed_ups_takes_them_off_again():
    edit, on = sample_edits.a_cap_on_the_logits, replace(TUNED, pad_vocab=False)
    late, _ = three_steps(LONG["gpt2"], edit, on, "fp32", edit_last=True)
    assert_same(late, three_steps(LONG["gpt2"], edit, Speedups())[0])


def test_the_report_names_the_speed_up_the_layer_and_the_reason():
    _, edited = three_steps(LONG["gpt2"], sample_edits.a_long_window, TUNED, "fp32")
    rows = [text for _, text in left_off_rows(edited, set())]
    assert "fused-attention in trf_blocks.0.att, as its causal_mask was edited" in rows


def test_fp8_converts_only_the_stock_linear_layers():
    edited = model_with(SMALL, random_weights())
    sample_edits.a_subclass_of_linear(edited)
    sample_edits.first(edited).att.qkv.register_forward_hook(lambda *args: None)
    x = torch.randn(1, 16, 32)
    before = sample_edits.first(edited).ff(x)
    convert_to_fp8(edited.trf_blocks, on_cpu("fp8").hardware)
    assert torch.equal(sample_edits.first(edited).ff(x), before)
    assert sum(isinstance(layer, Float8Linear) for layer in edited.modules()) == 8 - 3


def test_sampling_gives_no_cache_to_a_layer_that_looks_back_by_itself():
    edited = sped_up(SMALL, random_weights()).eval()
    sample_edits.after(edited.trf_blocks[0].ff, "forward", lambda self, y, x: y + 9 * x.cumsum(1))
    texts = [generate_tokens(edited, [1], 12, Sampling(), on_cpu("fp32"), c) for c in (True, False)]
    assert list(texts[0]) == list(texts[1])


@pytest.mark.parametrize(
    "cfg", [SMALL, QWEN, *(replace(c, tie_head=True, drop_rate=0.1) for c in (SMALL, QWEN))]
)
@pytest.mark.parametrize("name", ["fp32", "fp8"])
def test_the_stock_model_has_no_edits_and_loses_no_speed_up(cfg, name):
    stock = sped_up(cfg, random_weights(cfg), replace(EVERYTHING, compile=False), on_cpu(name))
    undo_outdated_swaps(stock)
    assert not edits_in(stock).of_the_model and not left_off_rows(stock, set())


@pytest.mark.parametrize("arch", ["llama", "qwen2"])
def test_a_stock_model_without_norms_in_its_attention_loses_no_speed_up(arch):
    cfg = replace(QWEN, arch=arch)
    stock = sped_up(cfg, random_weights(cfg), TUNED, on_cpu("fp32"))
    assert not left_off_rows(stock, set())
