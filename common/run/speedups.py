"""Which optimisations can act on this device, and which of those are on by default."""

import platform
from argparse import Namespace
from dataclasses import fields, replace

import torch

from ..config import Speedups
from ..distributed import World
from ..kernels.onednn import onednn_available
from ..measure.kernel_timing import MARGIN, timed_gains
from ..precision import Precision
from ..support.errors import UserError, first_line
from .options import flag

COMPILE_FROM_FLOPS = 5e15  # a minute of an A100 at 80 TFLOP/s: shorter runs cannot repay compiling


def why_not(name: str, precision: Precision) -> str:
    """Why this speed-up cannot act here, or "" if it can."""
    hardware = precision.hardware
    if name == "pin_memory" and hardware.backend not in ("nvidia", "rocm"):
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


def reuses_memory(args: Namespace, precision: Precision) -> bool:
    """Known before the plan is made, as the allocator is best tuned before much is allocated."""
    # These two are for saving memory, and what they drop would stay in the heap, as holes.
    frugal = args.script == "fsdp" or args.activation_checkpointing
    wanted = not frugal if args.reuse_memory is None else args.reuse_memory
    return wanted and not why_not("reuse_memory", precision)


def default_speedups(
    precision: Precision, flops: float = 0, gains: dict[str, float] | None = None
) -> Speedups:
    """For a run of so many `flops`. `gains` are those of an earlier timing."""
    hardware = precision.hardware
    gains = timed_gains(precision) if gains is None else gains
    usable = Speedups(**{f.name: not why_not(f.name, precision) for f in fields(Speedups)})
    has_triton = hardware.is_gpu and (hardware.capability or (8, 0)) >= (8, 0)
    return replace(
        usable,
        onednn=usable.onednn and gains.get("onednn", 1) >= MARGIN,
        fused_attention=gains.get("fused_attention", 1) > 1 / MARGIN,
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
    speedups = replace(speedups, compile=all(world.gather(speedups.compile)))  # cards may differ
    if speedups.compile:
        problem = next(filter(None, world.gather(why_compile_fails(world.device))), "")
        if problem and requested:
            raise UserError(
                f"--compile does not work here ({problem}). It needs a C++ compiler on a CPU, "
                "and Triton on a GPU. Install that, or use --no-compile."
            )
        if problem:
            return replace(speedups, compile=False), f"off: a trial compilation failed ({problem})"
    return speedups, compile_line(speedups.compile, requested, precision)


def compile_line(on: bool, requested: bool | None, precision: Precision) -> str:
    if on:
        return "on: " + ("requested" if requested else "this run is long enough to repay it")
    if requested is False:
        return "off"
    if default_speedups(precision, COMPILE_FROM_FLOPS, gains={}).compile:
        return "off: this run is too short to repay it (--compile forces it)"
    return "off: not known to pay on this device (--compile forces it)"


def why_compile_fails(device: torch.device) -> str:
    """torch.compile is lazy: a missing compiler shows only at the first call. So make one."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:  # each back end has its own kinds
        return first_line(error)
    return ""
