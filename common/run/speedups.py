"""Which optimisations can act on this device, and which of those are on by default."""

import platform
from argparse import Namespace
from dataclasses import fields, replace

import torch

from ..config import Speedups
from ..distributed import World
from ..kernels.matmul import onednn_available
from ..precision import Precision
from ..support.errors import UserError, first_line
from .options import flag

COMPILE_FROM_FLOPS = 5e15  # a minute of an A100 at 80 TFLOP/s: shorter runs cannot repay compiling


def why_not(name: str, precision: Precision) -> str:
    """Why this speed-up cannot act here, or "" if it can."""
    hardware = precision.hardware
    if name == "pin_memory" and hardware.device_type != "cuda":
        return "only CUDA copies asynchronously from pinned memory"
    if name in ("onednn", "fast_dropout", "reuse_memory") and hardware.backend != "cpu":
        return "it is for CPUs"
    if name == "onednn" and not onednn_available():
        return "this build of torch has no oneDNN"
    if name == "onednn" and precision.name != "fp32":
        return "it is for fp32 matmuls"
    if name == "reuse_memory" and platform.libc_ver()[0] != "glibc":
        return "it tunes Linux's glibc allocator"
    if name == "fused_optimizer" and hardware.backend == "mps" and precision.loss_scaling:
        return "on MPS, fused AdamW has been seen to step despite an fp16 overflow"
    return ""


def default_speedups(precision: Precision, flops: float = 0) -> Speedups:
    """For a run that has `flops` of work for each rank."""
    hardware = precision.hardware
    usable = Speedups(**{f.name: not why_not(f.name, precision) for f in fields(Speedups)})
    has_triton = hardware.is_gpu and (hardware.capability or (8, 0)) >= (8, 0)
    amd_cpu = hardware.backend == "cpu" and "AMD" in hardware.name
    return replace(
        usable,
        onednn=usable.onednn and amd_cpu,
        # There, the fused bf16 kernel is slower than attention by hand.
        fused_attention=not (amd_cpu and hardware.bf16 and precision.dtype == torch.bfloat16),
        recompute_gelu=hardware.backend == "cpu",
        activation_checkpointing=False,
        compile=has_triton and flops >= COMPILE_FROM_FLOPS,
    )


def requested_speedups(args: Namespace, precision: Precision) -> dict[str, bool]:
    """The switches given as flags. One that would do nothing is refused."""
    given = {f.name: getattr(args, f.name) for f in fields(Speedups)}
    refusals = [
        f"{flag(name)} cannot act here: {why_not(name, precision)}. Leave it out."
        for name, on in given.items()
        if on and why_not(name, precision)
    ]
    if refusals:
        raise UserError(" ".join(refusals))
    return {name: on for name, on in given.items() if on is not None}


def settle_compile(
    speedups: Speedups, requested: bool | None, precision: Precision, world: World
) -> tuple[Speedups, str]:
    """Check that a compiler is there, and give the report's line about it."""
    if not all(world.gather(speedups.compile)):  # the ranks' cards may differ
        speedups = replace(speedups, compile=False)
        if requested is False:
            return speedups, "off"
        if default_speedups(precision, COMPILE_FROM_FLOPS).compile:
            return speedups, "off: this run is too short to repay it (--compile forces it)"
        return speedups, "off: not known to pay on this device (--compile forces it)"
    problem = next(filter(None, world.gather(why_compile_fails(world.device))), "")
    if problem and requested:
        raise UserError(
            f"--compile does not work here ({problem}). It needs a C++ compiler on a CPU, "
            "and Triton on a GPU. Install that, or use --no-compile."
        )
    if problem:
        return replace(speedups, compile=False), f"off: a trial compilation failed ({problem})"
    return speedups, "on: " + ("requested" if requested else "this run is long enough to repay it")


def why_compile_fails(device: torch.device) -> str:
    """torch.compile is lazy: a missing compiler shows only at the first call. So make one."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:  # each back end has its own kinds
        return first_line(error)
    return ""
