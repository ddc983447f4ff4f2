"""Measure what a device's kernels really do: the bits that they keep, their errors, their speed."""

from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..loss import Matmul
from ..precision import Precision
from ..support.errors import UserError, first_line
from .audit import Audit
from .timing import now, timed

MANTISSA_BITS = {"fp32": 23, "tf32": 10, "fp16": 10, "bf16": 7, "fp8": 3}
LONG_SUM = 32_767  # terms, from which torch before 2.14 can multiply wrongly on an M1 or M2


def matmul_in(precision: Precision, onednn: bool = False) -> Matmul:
    """a @ b, the way a linear layer computes it under this precision."""
    # Importing these registers operators with torch, which must not happen under the doctor.
    from ..fp8 import ScaledTensor, fp8_dtypes, scaled_matmul
    from ..kernels.onednn import onednn_mm

    def through_autocast(a: Tensor, b: Tensor) -> Tensor:
        with precision.autocast():
            return a @ b

    def through_fp8(a: Tensor, b: Tensor) -> Tensor:
        e4m3, _ = fp8_dtypes(precision.hardware.fp8_fnuz)
        a8, b8 = ScaledTensor.quantize(a, e4m3), ScaledTensor.quantize(b, e4m3)
        return scaled_matmul(a8, b8, torch.float32, precision.hardware.fp8)

    if precision.name == "fp8":
        return through_fp8
    return onednn_mm if onednn else through_autocast


def mantissa_bits(matmul: Matmul, device: torch.device) -> int:
    """Send 1 and 1 + 2^-k through a matmul. Their gap survives only while bit k does."""
    size = 256  # a small matmul may be kept off the tensor cores
    gaps = 2.0 ** -torch.arange(1.0, 24.0)
    a = torch.ones(size, size)
    a[1:24, 0] += gaps
    a[0, 1] = 1.75  # 448 / 256: this makes fp8's scale a power of two, which moves no bits
    column = matmul(a.to(device), torch.eye(size, device=device))[:24, 0].float().cpu()
    survived = ((column[1:] - column[0]) / gaps - 1).abs() < 0.25
    return int(survived.cumprod(0).sum())


def relative_error(matmul: Matmul, device: torch.device) -> float:
    a, b = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    exact = a.double() @ b.double()
    result = matmul(a.to(device), b.to(device)).cpu().double()
    return float((result - exact).norm() / exact.norm())


def matmul_rate(
    matmul: Matmul, device: torch.device, dtype: torch.dtype, seconds: float = 0.3
) -> float:
    """FLOPs a second: the best of repeated square matmuls, as large as the time allows."""
    size, best, deadline = 256, 0.0, now(device) + seconds
    tile = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    while True:
        a = tile.repeat(size // 256, size // 256)
        # Twice, as the first call at a size also builds its kernel.
        took = min(timed(partial(matmul, a, a.T), device) for _ in range(2))
        best = max(best, 2 * size**3 / took)
        if size < 8192 and took < 0.01:
            size *= 2
        elif now(device) > deadline:
            return best


def probe_report(precision: Precision, device: torch.device, onednn: bool = False) -> str:
    """A warning if the matmuls contradict the settings, whatever the flags say. Else ""."""
    if precision.name not in ("fp32", "tf32"):
        return ""
    bits = mantissa_bits(matmul_in(precision, onednn), device)
    if precision.name == "tf32" and bits == MANTISSA_BITS["fp32"]:
        return "TF32 is allowed, but a test matmul kept all 23 mantissa bits: it is not in use"
    if bits < MANTISSA_BITS[precision.name]:
        return (
            f"{precision.name} was asked for, but a test matmul kept only {bits} of "
            f"{MANTISSA_BITS[precision.name]} mantissa bits: a driver or variable overrides torch"
        )
    return ""


def check_long_matmuls(precision: Precision, device: torch.device) -> None:
    """The output layer's backward pass sums over the whole vocabulary. Try such a sum.

    A faulty kernel reads past the end of its matrices, so these are cut from larger ones: zeros
    there would hide the fault.
    """
    dtype = torch.float32 if precision.emulated else precision.dtype
    generator = torch.Generator().manual_seed(0)
    for length in (50_257, 50_304):
        # Small whole numbers, whose products and sums every format holds almost exactly.
        a, b = torch.randint(-2, 3, (2, 33, length), generator=generator).float()
        left = a.to(device, dtype)[:32]
        right = b.T.repeat(2, 1).to(device, dtype)[:length]
        exact = a[:32, :25_000] @ b.T[:25_000] + a[:32, 25_000:] @ b.T[25_000:]  # two short sums
        for product in (left @ right, left.T.contiguous().T @ right):
            error = float((product.cpu().float() - exact).norm() / exact.norm())
            if not error < 4 * torch.finfo(dtype).eps:
                raise UserError(
                    f"{precision.hardware.name} multiplies long matrices wrongly with torch "
                    f"{torch.__version__}: a trial was off by {error:.2%}, so GPT-2's "
                    "gradients would be wrong too. On a Mac, install torch 2.14 or later, as "
                    "scripts/bootstrap.py does. Or use --device cpu, or a --vocab-size below "
                    f"{LONG_SUM:,}."
                )


def check_loss_scaler(precision: Precision, device: torch.device, fused_optimizer: bool) -> None:
    """Make a gradient overflow, and see that the step is skipped. fp16 is not safe otherwise."""
    if not precision.loss_scaling:
        return
    weight = torch.ones(4).to(device).requires_grad_()
    try:
        optimizer = torch.optim.AdamW([weight], fused=fused_optimizer or None)
        scaler = torch.amp.GradScaler(device.type, 4.0)
        scaler.scale(weight.sum() * torch.inf).backward()
        scaler.step(optimizer)
        scaler.update()
        if weight.detach().cpu().eq(1).all() and scaler.get_scale() == 2:
            return
        fault = "it did not skip a step that overflowed"
    except (RuntimeError, TypeError) as error:
        fault = first_line(error)
    raise UserError(
        f"fp16 needs loss scaling, which failed a trial on {precision.hardware.name} ({fault}). "
        "Use --precision bf16 or fp32."
    )


def fuses_attention(
    precision: Precision, device: torch.device | None, head_dim: int, dropout: float
) -> bool:
    """In both directions. Where torch has no kernel, the same call silently stores all the scores.
    With no device, the answer is what torch's sources say of that kind."""
    hardware = precision.hardware
    if dropout and hardware.backend not in ("nvidia", "rocm"):
        return False  # see fused_attend
    if device is None:
        if hardware.backend == "nvidia":
            return not (precision.dtype == torch.bfloat16 and precision.emulated)
        return hardware.backend != "mps" or torch.__version__ >= "2.16"
    q, k, v = (torch.ones(1, 2, 64, head_dim).to(device).requires_grad_() for _ in range(3))
    with suppress(RuntimeError), torch.enable_grad(), Audit() as audit:
        with precision.autocast():
            context = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        audit.phase = "backward"
        context.sum().backward()
        operators = [(phase, operator) for phase, operator, _ in audit.flops]
        fused = all("scaled_dot_product" in name and "math" not in name for _, name in operators)
        return fused and {phase for phase, _ in operators} == {"forward", "backward"}
    return False
