"""The numerical probe, and the command built on it."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from common.commands import diagnosis
from common.measure import probe
from common.measure.cards import described_cards
from common.measure.probe import MANTISSA_BITS, mantissa_bits, matmul_in
from helpers import CPU, QUICK, SCRIPTS, TUNED, call, on_cpu, working_device

CHECK = SCRIPTS / "check_precision.py"


def with_bits(bits, nearest=True):
    """A matmul whose inputs keep only so many mantissa bits."""

    def shorten(x):
        dropped = 23 - bits
        half = (1 << dropped) // 2 if nearest else 0
        return ((x.view(torch.int32) + half) >> dropped << dropped).view(torch.float32)

    return lambda a, b: shorten(a) @ shorten(b)


@pytest.mark.parametrize("nearest", [True, False])
@pytest.mark.parametrize("bits", [2, 7, 10, 16, 22, 23])
def test_the_probe_finds_how_far_inputs_were_rounded(bits, nearest):
    assert mantissa_bits(with_bits(bits, nearest), CPU) == bits


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16", "fp8"])
def test_the_probe_on_real_formats(name):
    assert mantissa_bits(matmul_in(on_cpu(name)), CPU) == MANTISSA_BITS[name]


def test_training_says_when_fp32_is_not_fp32(monkeypatch):
    assert "mantissa" not in call(TUNED, *QUICK, "--dry-run").ok().out
    monkeypatch.setattr(probe, "matmul_in", lambda *args: with_bits(10))
    assert "kept only 10 of 23 mantissa bits" in call(TUNED, *QUICK, "--dry-run").ok().out


@pytest.mark.parametrize("device", ["cpu", "mps", "cuda"])
def test_the_json_report(device):
    working_device(device)
    result = json.loads(call(CHECK, "--device", device, "--json").ok().out)
    assert result["ok"] and result["measured"]
    errors = [result["precisions"][name]["error_against_fp64"] for name in ("fp32", "fp16", "bf16")]
    assert errors == sorted(errors) and 0 < errors[0] < 1e-6
    assert {entry["phase"] for entry in result["audit"]} == {"forward", "backward"}


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16", "fp8"])
def test_a_sound_step_passes_at_every_precision(name):
    assert diagnosis.check_step(on_cpu(name), CPU)["ok"]


def test_a_silently_wrong_kernel_exits_non_zero(monkeypatch):
    attention = torch.nn.functional.scaled_dot_product_attention

    def wrong_in_training(*qkv, **options):
        return attention(*qkv, **{} if qkv[0].requires_grad else options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", wrong_in_training)
    result = call(CHECK, "--device", "cpu", "--precision", "fp32")
    assert "MISMATCH" in result.refused("does not compute").out


class LongSumsReadTooFar(TorchDispatchMode):
    """As on an M1 before torch 2.14: whatever lies after the matrices joins a long sum."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.mm.default and args[0].shape[1] > 32_768:
            return result + 0.05 * result.roll(1, 0)
        return result


def test_wrong_long_matmuls_stop_only_the_runs_that_have_them(gpt2_tokenizer):
    flags = [*QUICK, "--emb-dim", 16, "--dry-run"]
    with LongSumsReadTooFar():
        call(TUNED, *flags).ok()
        call(TUNED, *flags, "--tokenizer", "gpt2").refused("long matrices wrongly", "2.14")
        call(CHECK, "--device", "cpu", "--precision", "fp32").refused("long matrices wrongly")


def test_simulation_is_marked_as_not_measured():
    for card in described_cards():
        assert "not measured" in call(CHECK, "--simulate", card).ok().out
    t4 = json.loads(call(CHECK, "--simulate", "t4", "--json").ok().out)
    assert (t4["precision"], t4["loss_scaling"], t4["measured"]) == ("fp16", True, False)
    call(CHECK, "--simulate", "T5").refused("T4")
    call(CHECK, "--simulate", "T4", "--precision", "fp8").refused("capability 8.9")
