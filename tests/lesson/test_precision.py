"""The policy table, through the real detection code, with torch's device queries replaced."""

import ast
import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from common.config import Speedups
from common.distributed import backend_for, place_rank
from common.kernels.onednn import onednn_available
from common.measure.audit import Audit, audit_step
from common.measure.flops import count_parameters, flops_per_token, known_peak
from common.measure.probe import check_loss_scaler
from common.model import GPTModel
from common.planning.speedups import COMPILE_FROM_FLOPS, default_speedups
from common.precision import (
    Hardware,
    PrecisionError,
    choose_precision,
    detect_hardware,
    select_device,
)
from common.support.errors import UserError, explain
from helpers import ROOT, SMALL, on_cpu, random_weights, sped_up

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def card(monkeypatch):
    def describe(name, capability, arch=None):
        def has_bf16(including_emulation=True):  # as torch answers
            return bool(arch) or including_emulation or capability >= (8, 0)

        queries = {
            "device": lambda _: contextlib.nullcontext(),
            "get_device_name": lambda _: name,
            "get_device_capability": lambda _: capability,
            "get_device_properties": lambda _: SimpleNamespace(gcnArchName=f"{arch}:xnack-"),
            "is_bf16_supported": has_bf16,
            "is_tf32_supported": lambda: arch in ("gfx942", "gfx950"),
        }
        for query, answer in queries.items():
            monkeypatch.setattr(torch.cuda, query, answer)
        monkeypatch.setattr(torch.version, "hip", "7.0" if arch else None)
        return detect_hardware("cuda")

    return describe


def lines(precision):
    return {line[:14].strip(): line[15:] for line in precision.describe().splitlines()}


@pytest.mark.parametrize(
    ("name", "capability", "arch", "dtype", "tensor_cores", "tf32", "fp8"),
    [
        ("NVIDIA GeForce GTX 1080", (6, 1), None, FP32, False, False, False),
        ("NVIDIA GeForce GTX 1660 Ti", (7, 5), None, FP32, False, False, False),
        ("Tesla V100-SXM2-16GB", (7, 0), None, FP16, True, False, False),
        ("Tesla T4", (7, 5), None, FP16, True, False, False),
        ("NVIDIA A100-SXM4-40GB", (8, 0), None, BF16, True, True, False),
        ("NVIDIA GeForce RTX 4090", (8, 9), None, BF16, True, True, True),
        ("NVIDIA H100 80GB HBM3", (9, 0), None, BF16, True, True, True),
        ("NVIDIA GeForce RTX 5090", (12, 0), None, BF16, True, True, True),
        ("AMD Instinct MI250X", (9, 0), "gfx90a", BF16, True, False, False),
        ("AMD Instinct MI300X", (9, 4), "gfx942", BF16, True, True, True),
        ("AMD Radeon RX 6800", (10, 3), "gfx1030", FP32, False, False, False),
    ],
)
def test_gpu_policy(card, name, capability, arch, dtype, tensor_cores, tf32, fp8):
    hardware = card(name, capability, arch)
    auto = choose_precision(hardware, "auto")
    assert (auto.dtype, auto.tf32, auto.loss_scaling) == (dtype, tf32, dtype == FP16)
    report = lines(auto)
    assert report["Tensor cores"].startswith("yes") == tensor_cores
    assert report["TF32"].startswith("allowed") == tf32
    assert report["Loss scaling"].startswith("on") == (dtype == FP16)
    assert auto.describe().count("--precision fp32") == (dtype != FP32)
    assert not choose_precision(hardware, "fp32").tf32
    assert hardware.fp8_fnuz == (arch == "gfx942")
    for request, possible in (("tf32", tf32), ("fp8", fp8)):
        with contextlib.nullcontext() if possible else pytest.raises(PrecisionError, match=request):
            assert choose_precision(hardware, request).name == request


@pytest.mark.parametrize("native", [True, False])
def test_xpu_policy(monkeypatch, native):
    monkeypatch.setattr(torch.xpu, "get_device_name", lambda _: "Intel GPU")
    monkeypatch.setattr(torch.xpu, "is_tf32_supported", lambda: native)
    monkeypatch.setattr(
        torch.xpu, "is_bf16_supported", lambda including_emulation: including_emulation or native
    )
    auto = choose_precision(detect_hardware("xpu"))
    assert (auto.dtype, auto.tf32) == (BF16 if native else FP32, native)


def test_apple_policy(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M1 Pro")
    hardware = detect_hardware("mps")
    assert choose_precision(hardware).dtype == FP32
    assert "emulated" in choose_precision(hardware, "bf16").describe()
    half = choose_precision(hardware, "fp16")
    assert half.loss_scaling and not half.tf32
    assert not default_speedups(half).fused_optimizer
    assert not default_speedups(half).pin_memory


@pytest.mark.parametrize(
    ("flag", "dtype"),
    [("avx2", FP32), ("avx512_f", FP32), ("avx512_bf16", BF16), ("amx_bf16", BF16)],
)
def test_cpu_policy(monkeypatch, flag, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {flag: True})
    assert (on_cpu("auto").dtype, on_cpu("auto").tf32) == (dtype, False)
    assert on_cpu("bf16").dtype == BF16
    assert ("Warning" in lines(on_cpu("bf16"))) == (dtype == FP32)
    assert on_cpu("fp8").emulated


def test_forced_bf16_on_a_t4_is_honoured_with_a_warning(card):
    forced = choose_precision(card("Tesla T4", (7, 5)), "bf16")
    assert forced.dtype == BF16 and "emulated" in lines(forced)["Warning"]


def test_the_override_variable_is_reported_and_obeyed(card, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    auto = choose_precision(card("A100", (8, 0)))
    assert not auto.tf32 and "NVIDIA_TF32_OVERRIDE=0" in lines(auto)["Environment"]


def test_apply_sets_what_the_report_says(card):
    for request, setting in (("auto", "tf32"), ("fp32", "ieee")):
        choose_precision(card("A100", (8, 0)), request).apply()
        assert torch.backends.cuda.matmul.fp32_precision == setting


def test_gpu_defaults(card):
    a100, t4 = choose_precision(card("A100", (8, 0))), choose_precision(card("Tesla T4", (7, 5)))
    assert default_speedups(a100, COMPILE_FROM_FLOPS).compile
    assert not default_speedups(a100, 1e12).compile
    assert default_speedups(t4, COMPILE_FROM_FLOPS).compile
    assert default_speedups(t4).pin_memory and not default_speedups(t4).onednn


@pytest.mark.parametrize("vendor", ["AMD EPYC", "Intel Xeon"])
def test_kernels_are_chosen_by_timing_and_never_by_name(vendor):
    hardware = Hardware("cpu", vendor, bf16=True)
    fp32, bf16 = (choose_precision(hardware, name) for name in ("fp32", "bf16"))
    assert default_speedups(fp32, gains={"onednn": 2.0}).onednn == onednn_available()
    assert not default_speedups(fp32, gains={"onednn": 1.1}).onednn
    assert not default_speedups(bf16, gains={"fused_attention": 0.6}).fused_attention
    assert default_speedups(bf16, gains={"fused_attention": 0.9}).fused_attention


def test_the_audit_counts_the_linear_operators_that_mps_keeps_whole():
    x, weight, audit = torch.ones(5, 3), torch.ones(7, 3), Audit()
    with torch.inference_mode(), audit:  # here too, `linear` is not broken up
        torch.nn.functional.linear(x, weight)
    backward = mock.Mock(__name__="linear_backward.default")
    audit.__torch_dispatch__(backward, (), (x, torch.ones(5, 7), weight, [True, True, False]))
    assert list(audit.flops.values()) == [210, 420]


def test_a_scaler_that_steps_despite_an_overflow_is_refused(monkeypatch):
    check_loss_scaler(on_cpu("fp16"), torch.device("cpu"), fused_optimizer=True)
    monkeypatch.setattr(torch.amp.GradScaler, "step", lambda _, optimizer: optimizer.step())
    monkeypatch.setattr(torch.amp.GradScaler, "update", lambda _: None)
    with pytest.raises(UserError, match="did not skip"):
        check_loss_scaler(on_cpu("fp16"), torch.device("cpu"), fused_optimizer=False)


def test_an_nccl_error_keeps_its_cause_and_names_the_network_settings():
    text = (
        "NCCL error in: x.cpp:77, unhandled system error\nLast error:\nsocketStartConnect: refused"
    )
    message = explain(torch.distributed.DistBackendError(text))
    assert all(
        word in message for word in ("socketStartConnect", "GLOO_SOCKET_IFNAME", "InfiniBand")
    )
    assert "--resume" not in message


def test_a_peak_is_claimed_only_for_a_known_card_and_dtype(card):
    assert known_peak(choose_precision(card("NVIDIA H100 PCIe", (9, 0)))) == 756e12
    assert known_peak(choose_precision(card("NVIDIA H100 PCIe", (9, 0)), "fp32")) is None
    for name in ("NVIDIA L40S", "NVIDIA RTX A1000", "NVIDIA GeForce RTX 4090 Laptop GPU"):
        assert known_peak(choose_precision(card(name, (8, 9)))) is None


def test_an_nvidia_machine_with_a_cpu_build_is_told(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr("shutil.which", lambda name: name)
    device, note = select_device("auto")
    assert device.type == "cpu" and "CPU-only build" in note
    with pytest.raises(PrecisionError, match="CPU-only build"):
        select_device("cuda")


def test_a_build_without_kernels_for_the_card_is_named(monkeypatch):
    def no_kernel(*shape, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    device, note = select_device("auto")
    assert device.type == "cpu" and "CUDA 12.6 build" in note


def test_ranks_are_placed_on_gpus(monkeypatch):
    cuda = torch.device("cuda")
    assert place_rank(cuda, 3, 4, 4) == (torch.device("cuda:3"), "")
    assert "3 of 4 GPUs are idle" in place_rank(cuda, 0, 1, 4)[1]
    with pytest.raises(UserError, match="--nproc-per-node 1"):
        place_rank(cuda, 0, 2, 1)
    with pytest.raises(UserError, match="Apple"):
        place_rank(torch.device("mps"), 0, 2, 1)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert "cuda:nccl" in backend_for(cuda) and backend_for(torch.device("cpu")) == "gloo"


def test_precision_py_can_be_copied_alone():
    tree = ast.parse((ROOT / "common" / "precision.py").read_bytes())
    imported = {a.name for n in ast.walk(tree) if isinstance(n, ast.Import) for a in n.names}
    imported |= {n.module for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)}
    assert imported - sys.stdlib_module_names == {"torch"}


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16"])
def test_the_audit_counts_every_matmul_in_its_dtype(name, fast):
    model = sped_up(SMALL, random_weights(), Speedups(fused_attention=fast, chunked_loss=fast))
    tokens = torch.randint(257, (2, 16))
    audit = audit_step(model, tokens, tokens, on_cpu(name))
    assert audit.shares() == {name: 1.0}
    assert audit.flops.total() == 32 * flops_per_token(SMALL, 16)
    assert all(p.grad is None for p in model.parameters())
    assert count_parameters(SMALL) == sum(p.numel() for p in model.parameters())


def test_the_audit_tells_allowed_from_used(card):
    a100, tokens = choose_precision(card("A100", (8, 0))), torch.randint(257, (2, 16))
    in_bf16 = audit_step(GPTModel(SMALL), tokens, tokens, on_cpu("bf16"))
    assert "TF32 is allowed but has no fp32 matmul" in in_bf16.describe(a100)
    autocast_never_started = audit_step(GPTModel(SMALL), tokens, tokens, on_cpu("fp32"))
    assert "no matmul ran in bf16" in autocast_never_started.describe(a100)
