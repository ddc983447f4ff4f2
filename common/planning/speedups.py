"""Which optimisations can act on this device, and which of those are on by default."""

from dataclasses import fields, replace

import torch

from ..config import ModelConfig, Speedups
from ..distributed import World
from ..flags.options import LOOPS, Options, flag
from ..kernels.onednn import onednn_available
from ..measure.kernel_timing import MARGIN, timed_gains
from ..measure.probe import fuses_attention
from ..precision import Precision
from ..support.allocator import has_glibc, return_freed_memory, reuse_freed_memory
from ..support.errors import UserError, first_line

COMPILE_FROM_FLOPS = 1e17  # a long run: on an H100, several minutes
ONLY_AS_KERNELS = ("onednn", "fast_dropout", "share_prefix")


def why_not(name: str, precision: Precision) -> str:
    """Why this speed-up cannot act here, or "" if it can."""
    hardware = precision.hardware
    if name == "pin_memory" and hardware.backend not in ("nvidia", "rocm"):
        return "only CUDA copies asynchronously from pinned memory"
    if name == "cuda_graphs" and hardware.backend != "nvidia":
        return "it is for NVIDIA's GPUs"
    if name in ("onednn", "fast_dropout", "reuse_memory") and hardware.backend != "cpu":
        return "it is for CPUs"
    if name == "onednn" and not onednn_available():
        return "this build of torch has no oneDNN"
    if name == "onednn" and precision.name != "fp32":
        return "it is for fp32 matmuls"
    if name == "cast_frozen" and precision.dtype == torch.float32:
        return "it is for bf16 and fp16"
    if name == "reuse_memory" and not has_glibc():
        return "it tunes Linux's glibc allocator"
    if name == "fused_optimizer" and hardware.backend == "mps" and precision.loss_scaling:
        return "on MPS, fused AdamW has been seen to step despite an fp16 overflow"
    return ""


def tune_allocator(options: Options, precision: Precision) -> None:
    """On a CPU, keep the memory that one step frees for the next. But a run that is trying to save
    memory hands it back at once. Call this before much is allocated."""
    if reuses_memory(options, precision):
        reuse_freed_memory()
    elif precision.hardware.backend == "cpu" and _saves_memory(options):
        return_freed_memory()  # Otherwise freed activations fragment the heap.


def reuses_memory(args: Options, precision: Precision) -> bool:
    wanted = not _saves_memory(args) if args.reuse_memory is None else args.reuse_memory
    return wanted and not why_not("reuse_memory", precision)


def _saves_memory(options: Options) -> bool:
    return LOOPS[options.script].sharded or bool(options.activation_checkpointing)


def default_speedups(
    precision: Precision, flops: float = 0, gains: dict[str, float] | None = None
) -> Speedups:
    """For a run of so many `flops`. `gains` are those of an earlier timing."""
    hardware = precision.hardware
    gains = timed_gains(precision) if gains is None else gains
    usable = Speedups(**{f.name: not why_not(f.name, precision) for f in fields(Speedups)})
    return replace(
        usable,
        onednn=usable.onednn and gains.get("onednn", 1) >= MARGIN,
        fused_attention=gains.get("fused_attention", 1) > 1 / MARGIN,
        recompute_gelu=hardware.backend == "cpu",
        share_prefix=hardware.backend == "cpu",  # on a GPU its waits and masks cost more
        activation_checkpointing=False,
        compile=may_compile(precision) and flops >= COMPILE_FROM_FLOPS,
    )


def acting_speedups(
    options: Options,
    model: ModelConfig,
    precision: Precision,
    device: torch.device | None,
    compiles: bool = False,
    timed: dict | None = None,
) -> Speedups:
    """The defaults and the flags, less those that would have nothing to act on in this run."""
    on = replace(default_speedups(precision, 0, (timed or {}).get("gains", {})), compile=compiles)
    if options.tuned_kernels is False:
        on = replace(on, **dict.fromkeys(ONLY_AS_KERNELS, False))
    on = replace(on, **requested_speedups(options, precision))
    dropout, records = model.drop_rate if model.arch == "gpt2" else 0.0, options.instructions
    fused = on.fused_attention and fuses_attention(precision, device, model.head_size, dropout)
    recomputed_anyway = on.compile or on.activation_checkpointing
    is_sharded = options.loop.sharded  # 03 gathers each block once a pass, in its own dtype
    cannot_act = {
        "fused_attention": not fused,
        "fast_dropout": not model.drop_rate,
        "recompute_gelu": model.arch != "gpt2" or recomputed_anyway or model.lora_rank,
        "cast_frozen": not model.lora_rank or is_sharded,
        "share_prefix": not records or is_sharded or recomputed_anyway or model.drop_rate,
        "cuda_graphs": options.loop.distributed
        or (on.activation_checkpointing or on.recompute_gelu)  # recomputing reads the RNG's state
        or (records and not model.lora_rank)  # each shape would keep all gradients
        or (records and on.share_prefix),  # it reads the tokens in each pass
    }
    left_off = {name: False for name, applies in cannot_act.items() if applies}
    return replace(on, reuse_memory=reuses_memory(options, precision), **left_off)


def kernel_timings(precision: Precision, world: World, earlier: dict) -> dict:
    """A resumed run keeps its `earlier` ones, because another kernel would round differently."""
    where = f"{precision.hardware.name}, {precision.name}"
    if world.gather(earlier.get("where") == where)[0]:
        return earlier
    gains = world.gather(timed_gains(precision) if world.is_main else {})[0]
    return {"where": where, "gains": gains}


def may_compile(precision: Precision) -> bool:
    """torch accepts cards from capability 7.0. Triton promises only 8.0, so a trial decides."""
    hardware = precision.hardware
    return hardware.is_gpu and (hardware.capability or (7, 0)) >= (7, 0) and not precision.emulated


def requested_speedups(args: Options, precision: Precision) -> dict[str, bool]:
    """The switches given as flags. One that would do nothing is refused."""
    given = {f.name: getattr(args, f.name, None) for f in fields(Speedups)}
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
    return speedups, compile_line(speedups.compile, requested)


def compile_line(on: bool, requested: bool | None) -> str:
    if requested is None:
        return "on" if on else "off: not known to pay on this device (--compile forces it)"
    return "on: requested" if on else "off"


def why_compile_fails(device: torch.device) -> str:
    """torch.compile is lazy: a missing compiler shows only at the first call. So make one."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:  # each back end has its own kinds
        return first_line(error)
    return ""
