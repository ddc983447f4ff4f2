"""Scaled tensors and the fp8 layer, against fp64 and torchao."""

import copy
import math
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode

from common.fp8 import (
    PLAIN_DTYPES,
    SCALED_DTYPES,
    Float8Linear,
    ScaledTensor,
    describe_fp8,
    scaled_matmul,
    widen,
)
from common.precision import detect_hardware
from helpers import (
    DDP,
    QUICK,
    SMALL,
    TUNED,
    call,
    fork,
    losses,
    on_cpu,
    random_weights,
    relative_error,
    saved,
    sped_up,
    working_device,
)

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
formats = st.sampled_from(SCALED_DTYPES)
tensors = st.builds(
    lambda seed, power: (
        torch.randn(5, 7, generator=torch.Generator().manual_seed(seed)) * 2.0**power
    ),
    st.integers(0, 999),
    st.integers(-90, 90),
)


def assert_rounded(ours, source, *dtypes):
    """Each cast may move a value by half a step of its format, and no further."""
    bits = {E4M3: 3, torch.float8_e4m3fnuz: 3, torch.float16: 10}
    source, limit = source.double(), 0
    for dtype in dtypes:
        step, info = 2.0 ** -bits.get(dtype, 2), torch.finfo(dtype)
        below_normal = source.abs().max() * info.smallest_normal / info.max
        limit = limit + torch.maximum(source.abs() + limit, below_normal) * step * 0.501
    assert ((ours.double() - source).abs() <= limit).all()


@given(tensors, formats, formats)
def test_casts_round_to_nearest_and_spare_the_source(source, first, second):
    before = source.clone()
    scaled = ScaledTensor.quantize(source, first)
    assert scaled.values.dtype == first and scaled.amax == source.abs().max()
    assert_rounded(scaled.dequantize(), source, first)
    assert_rounded(scaled.requantize(second).dequantize(), source, first, second)
    assert torch.equal(scaled.t().dequantize(), scaled.dequantize().T)
    assert torch.equal(source, before)


@given(tensors, formats, st.sampled_from([-3.0, 0.125, 1000.0]))
def test_scalars_touch_only_the_scale(source, dtype, factor):
    scaled = ScaledTensor.quantize(source, dtype)
    for result, by in ((factor * scaled, factor), (scaled / factor, 1 / factor)):
        assert result.values is scaled.values
        assert relative_error(result.dequantize(), scaled.dequantize().double() * by) < 1e-6
        assert result.amax.item() == pytest.approx(scaled.amax.item() * abs(by), rel=1e-6)


@pytest.mark.parametrize("plain", PLAIN_DTYPES)
@pytest.mark.parametrize("dtype", SCALED_DTYPES)
def test_tiny_zero_and_non_finite_values(dtype, plain):
    for value in (2.0**-17, 0.0):
        source = torch.full((3,), value, dtype=plain)
        torch.testing.assert_close(
            ScaledTensor.quantize(source, dtype).dequantize(plain), source, atol=0, rtol=1e-6
        )
    for bad in (math.inf, -math.inf, math.nan):
        scaled = ScaledTensor.quantize(torch.tensor([1, bad, 2], dtype=plain), dtype)
        assert not scaled.amax.isfinite() and not scaled.dequantize()[1].isfinite()
        assert not scaled.requantize(E4M3).dequantize()[1].isfinite()


def test_integer_targets_are_refused():
    with pytest.raises(TypeError, match="uint8"):
        ScaledTensor.quantize(torch.ones(2), torch.uint8)
    with pytest.raises(TypeError, match="int32"):
        ScaledTensor.quantize(torch.ones(2), E4M3).dequantize(torch.int32)


@pytest.mark.parametrize("dtype", SCALED_DTYPES[:4])
def test_widen_equals_torchs_cast(dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).view(8, 32).T
    torch.testing.assert_close(widen(values), values.float(), atol=0, rtol=0, equal_nan=True)


def run_layer(layer, x, grad):
    x = x.clone().requires_grad_()
    y = layer(x)
    y.backward(grad)
    return [t.cpu() for t in (y, x.grad, layer.weight.grad, layer.bias.grad)]


def test_the_layer_against_torchao_and_fp64():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    plain, x, grad = nn.Linear(32, 48), torch.randn(3, 7, 32), torch.randn(3, 7, 48) * 1e-6
    torchao = convert_to_float8_training(
        copy.deepcopy(plain), config=Float8LinearConfig(emulate=True)
    )
    ours = run_layer(Float8Linear(copy.deepcopy(plain)), x, grad)
    for result, theirs in zip(ours, run_layer(torchao, x, grad), strict=True):
        assert relative_error(result, theirs) < 1e-5
    exact = run_layer(plain.double(), x.double(), grad.double())
    for result, truth in zip(ours[:3], exact, strict=False):
        assert 0.01 < relative_error(result, truth) < 0.08  # really fp8, and no worse


def test_a_non_finite_gradient_reaches_the_weights():
    grad = torch.ones(16, 16)
    grad[3, 4] = math.inf
    results = run_layer(Float8Linear(nn.Linear(16, 16)), torch.randn(16, 16), grad)
    assert not results[1].isfinite().all() and not results[2].isfinite().all()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torchs_scaled_matmul_agrees_with_the_emulation(device):
    hardware = detect_hardware(working_device(device))
    if device == "cuda" and not hardware.fp8:
        pytest.skip("this GPU has no fp8")
    plain, x, grad = nn.Linear(32, 48), torch.randn(21, 32), torch.randn(21, 48)
    emulated = run_layer(Float8Linear(copy.deepcopy(plain), False, hardware.fp8_fnuz), x, grad)
    layer = Float8Linear(plain.to(device), True, hardware.fp8_fnuz)
    for ours, theirs in zip(run_layer(layer, x.to(device), grad.to(device)), emulated, strict=True):
        assert relative_error(ours, theirs) < 2e-3


def test_every_native_call_obeys_cudas_shape_and_layout_rules(monkeypatch):
    """Autograd cannot run on fake CUDA tensors, so each call is replayed on them."""
    calls, real = [], torch._scaled_mm

    def replay(a, b, out_dtype):
        with FakeTensorMode():
            a, b = (
                torch.empty_strided(*spec, dtype=dtype, device="cuda") for *spec, dtype in (a, b)
            )
            one = torch.ones((), device="cuda")
            return real(a, b, one, one, out_dtype=out_dtype)

    def record(a, b, scale_a, scale_b, out_dtype):
        calls.append(((a.shape, a.stride(), a.dtype), (b.shape, b.stride(), b.dtype), out_dtype))
        return torch.zeros(len(a), b.shape[1], dtype=out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", record)
    run_layer(Float8Linear(nn.Linear(32, 48), True), torch.randn(3, 7, 32), torch.randn(3, 7, 48))
    assert [(a[2], b[2]) for a, b, _ in calls] == [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E4M3)]
    assert [replay(*call).shape for call in calls] == [(32, 48), (32, 32), (48, 32)]
    with pytest.raises(RuntimeError, match="16"):  # the unpadded token count would not pass
        replay(((48, 21), (21, 1), E5M2), ((21, 32), (1, 21), E4M3), torch.float32)


def test_emulation_multiplies_the_rounded_values_exactly():
    a, b = (ScaledTensor.quantize(torch.randn(16, 16), dtype) for dtype in (E5M2, E4M3))
    exact = a.dequantize().double() @ b.dequantize().double()
    assert relative_error(scaled_matmul(a, b, torch.float32, native=False), exact) < 1e-6


def test_layers_that_do_not_fit_are_left_and_reported():
    cfg = replace(SMALL, emb_dim=24)
    report = describe_fp8(sped_up(cfg, random_weights(cfg), precision=on_cpu("fp8")))
    assert "0 converted" in report and "8 left, as their widths" in report


@pytest.mark.slow
def test_training_in_fp8_tracks_fp32_and_saves_ordinary_weights():
    flags = [*QUICK, "--steps", 8, "--micro-batch-size", 1]
    call(TUNED, *flags, "--out", "fp32").ok()
    result = fork(DDP, *flags, "--precision", "fp8", "--out", "fp8", ranks=2).ok()
    assert "16 converted" in result.out and "emulation" in result.out
    assert losses("fp32") != losses("fp8") == pytest.approx(losses("fp32"), rel=0.02)
    kinds = [{k: (v.shape, v.dtype) for k, v in saved(f).weights.items()} for f in ("fp8", "fp32")]
    assert kinds[0] == kinds[1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_the_compiled_layer_equals_the_eager_one():
    plain, x, grad = nn.Linear(32, 48), torch.randn(21, 32), torch.randn(21, 48)
    eager = run_layer(Float8Linear(copy.deepcopy(plain)), x, grad)
    compiled = run_layer(torch.compile(Float8Linear(plain), fullgraph=True), x, grad)
    assert all(relative_error(a, b) < 1e-5 for a, b in zip(compiled, eager, strict=True))
