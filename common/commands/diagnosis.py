"""What will this machine compute, and is it right? The measurements of check_precision.py."""

from dataclasses import replace

import torch
from torch import Tensor

from ..building.architectures import ARCHITECTURES
from ..config import PRECISIONS, ModelConfig, Speedups
from ..display.report import as_rows, versions
from ..fp8 import describe_fp8
from ..kernels.apply import apply_speedups
from ..measure import probe
from ..measure.audit import audit_step
from ..model import GPTModel, init_like_gpt2
from ..planning.speedups import default_speedups
from ..precision import (
    Hardware,
    Precision,
    PrecisionError,
    choose_precision,
    detect_hardware,
    select_device,
)

# GPT-2's whole vocabulary, because a sum that long is where some devices go wrong.
TEST_MODEL = ModelConfig(vocab_size=50257, context_length=16, emb_dim=32, n_heads=2, n_layers=2)
# The relative error that rounding can explain. A wrong kernel is usually off by its whole size.
STEP_TOLERANCE = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "fp8": 0.3}


def simulate(hardware: Hardware, request: str) -> dict:
    return _decisions(choose_precision(hardware, request)) | {"measured": False, "ok": None}


def diagnose(device_request: str, request: str) -> dict:
    device, note = select_device(device_request)
    precision = choose_precision(detect_hardware(device), request)
    result: dict = _decisions(precision) | {"measured": True}
    for name, entry in result["precisions"].items():
        if entry["support"] != "unavailable":
            entry |= _measure(choose_precision(precision.hardware, name), device)
    model, batch = _test_model(default_speedups(precision), precision, device)
    precision.apply()
    audit = audit_step(model, *batch, precision)
    fp8 = describe_fp8(model) if precision.name == "fp8" else ""
    rows = [("Measured", audit.describe(precision)), ("Note", note), ("fp8 layers", fp8)]
    result["report"] += f"\n{as_rows(rows)}"
    result["audit"] = [
        {"phase": phase, "operator": operator, "dtype": dtype, "flops": flops}
        for (phase, operator, dtype), flops in audit.flops.items()
    ]
    probe.check_long_matmuls(precision, device)
    result["step"] = check_step(precision, device)
    bits = result["precisions"][precision.name].get("mantissa_bits", 0)
    result["ok"] = result["step"]["ok"] and bits >= probe.MANTISSA_BITS[precision.name]
    return result


def _decisions(precision: Precision) -> dict:
    support = {}
    for name in PRECISIONS[1:]:
        try:
            emulated = choose_precision(precision.hardware, name).emulated
            support[name] = {"support": "emulated" if emulated else "native"}
        except PrecisionError:
            support[name] = {"support": "unavailable"}
    return {
        "versions": versions(),
        "hardware": vars(precision.hardware),
        "precision": precision.name,
        "tf32": precision.tf32,
        "loss_scaling": precision.loss_scaling,
        "report": precision.describe(),
        "precisions": support,
    }


def _measure(precision: Precision, device: torch.device) -> dict:
    precision.apply()
    matmul = probe.matmul_in(precision, default_speedups(precision).onednn)
    try:
        return {
            "flops_per_second": probe.matmul_rate(matmul, device, precision.dtype),
            "error_against_fp64": probe.relative_error(matmul, device),
            "mantissa_bits": probe.mantissa_bits(matmul, device),
            "expected_mantissa_bits": probe.MANTISSA_BITS[precision.name],
        }
    except RuntimeError as error:  # one missing kernel must not hide the rest of the report
        return {"support": "unavailable", "failure": str(error).partition("\n")[0]}


def check_step(precision: Precision, device: torch.device, arch: str = "gpt2") -> dict:
    """One step of the fast path on the device, against hand-written fp64 layers on the CPU."""
    cpu = torch.device("cpu")
    exact = choose_precision(detect_hardware(cpu), "fp32")
    reference = _one_step(Speedups(), exact, cpu, arch, torch.float64)
    ours = _one_step(default_speedups(precision), precision, device, arch, torch.float32)
    errors = {n: float((ours[n] - reference[n]).norm() / reference[n].norm()) for n in ours}
    limit = STEP_TOLERANCE[precision.name]
    return {"errors": errors, "tolerance": limit, "ok": all(e <= limit for e in errors.values())}


def _one_step(
    speedups: Speedups, precision: Precision, device: torch.device, arch: str, dtype: torch.dtype
) -> dict[str, Tensor]:
    precision.apply()
    model, batch = _test_model(speedups, precision, device, arch)
    model.to(dtype)
    before = [parameter.detach().clone() for parameter in model.parameters()]
    # With a large eps the update follows the gradient's size, not only its (noisy) sign.
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=0.1, fused=speedups.fused_optimizer)
    scaler = torch.amp.GradScaler(device.type, 2.0**10, enabled=precision.loss_scaling)
    with precision.autocast():
        loss = model(*batch)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    gradient = [p.grad.clone() for p in model.parameters() if p.grad is not None]
    scaler.step(optimizer)
    update = [p - old for p, old in zip(model.parameters(), before, strict=True)]
    parts = {"loss": [loss[None]], "gradient": gradient, "update": update}
    # The blocks' share is small, and must not hide behind the output layer's.
    parts["blocks' gradient"] = gradient[2:-1]
    rows = TEST_MODEL.vocab_size  # any more only pad the vocabulary
    joined = {name: torch.cat([t[:rows].flatten() for t in part]) for name, part in parts.items()}
    return {name: vector.detach().cpu().double() for name, vector in joined.items()}


def _test_model(
    speedups: Speedups, precision: Precision, device: torch.device, arch: str = "gpt2"
) -> tuple[GPTModel, tuple[Tensor, Tensor]]:
    torch.manual_seed(0)
    model = ARCHITECTURES[arch](replace(TEST_MODEL, arch=arch))
    init_like_gpt2(model)
    shape = 2, 2, TEST_MODEL.context_length
    inputs, targets = torch.randint(TEST_MODEL.vocab_size, shape).to(device)
    apply_speedups(model, speedups, precision)
    return model.to(device), (inputs, targets)


def as_text(result: dict) -> str:
    lines = [", ".join(f"{name} {version}" for name, version in result["versions"].items())]
    if not result["measured"]:
        lines += ["Simulated from a description of the device, not measured."]
    lines += ["", result["report"], ""]
    heading = "  GFLOP/s  Error vs fp64  Mantissa bits" if result["measured"] else ""
    lines += [f"Precision  Support    {heading}".rstrip()]
    for name, entry in result["precisions"].items():
        line = f"{name:<10} {entry['support']:<11} {entry.get('failure', '')}"
        if "mantissa_bits" in entry:
            line += (
                f"{entry['flops_per_second'] / 1e9:8,.0f}  {entry['error_against_fp64']:13.1e}  "
                f"{entry['mantissa_bits']} of {entry['expected_mantissa_bits']}"
            )
        lines.append(line.rstrip())
    if not result["measured"]:
        return "\n".join(lines)
    total = sum(entry["flops"] for entry in result["audit"])
    lines += ["", "One training step of a small model, by share of FLOPs:"]
    lines += [
        f"{entry['flops'] / total:7.1%}  {entry['phase']:<9} {entry['dtype']}  {entry['operator']}"
        for entry in result["audit"]
    ]
    step = result["step"]
    errors = ", ".join(f"{name} {error:.1e}" for name, error in step["errors"].items())
    lines += ["", "Its relative error against hand-written fp64 layers on the CPU:"]
    lines += [f"  {errors} (limit {step['tolerance']:g}): {'ok' if step['ok'] else 'MISMATCH'}"]
    return "\n".join(lines)
