"""Choose how a run is computed: its speed-ups, and the sequences in a forward pass."""

import math
from dataclasses import replace

from ..config import ModelConfig, Speedups
from ..distributed import World
from ..flags.options import Options
from ..formats.checkpoint import Checkpoint
from ..measure.attention import fuses_attention
from ..measure.flops import flops_per_token
from ..measure.kernel_timing import timed_gains
from ..text.dataset import Dataset
from . import modern
from .fit import MemoryModel
from .machine import Machine
from .speedups import (
    compile_line,
    compile_pays,
    default_speedups,
    may_compile,
    requested_speedups,
    reuses_memory,
    settle_compile,
)
from .values import Execution, Problem

ONLY_AS_KERNELS = ("onednn", "fast_dropout", "cast_frozen", "share_prefix")


def choose_execution(
    options: Options,
    problem: Problem,
    dataset: Dataset,
    saved: Checkpoint | None,
    machine: Machine,
    world: World,
) -> tuple[Execution, str]:
    """Also returns a warning, if the run may not fit in memory."""
    precision = machine.precision
    timed = _timed_kernels(options, machine, world, saved)
    compiles, estimate = _should_compile(
        options, problem, len(dataset.train), saved, machine, world
    )
    on = acting_speedups(options, problem.model, machine, compiles, timed.get("gains", {}))
    on = replace(on, fused_attention=all(world.gather(on.fused_attention)))
    reason = compile_line(on.compile, options.compile)
    if machine.device is not None:
        on, reason = settle_compile(on, options.compile, precision, world)
    reason = estimate if estimate and compiles == on.compile else reason
    shape = problem.model, dataset.lengths(problem.context_length)[1], problem.batch_size
    fit = MemoryModel(options, *shape, problem.optimizer == "muon", machine).fit(on)
    chosen = precision, fit.micro_batch_size, fit.speedups
    return Execution(*chosen, reason, timed, fit.estimated_bytes), fit.warning


def _should_compile(
    options: Options,
    problem: Problem,
    train_tokens: int,
    saved: Checkpoint | None,
    machine: Machine,
    world: World,
) -> tuple[bool, str]:
    """The default, and the estimate that it rests on, if there is one."""
    if options.compile is not None or not all(world.gather(may_compile(machine.precision))):
        return False, ""
    if options.instructions:
        return False, "off: records differ in length, and each length would be compiled anew"
    model, context = problem.model, problem.context_length
    rate = machine.flops_per_second(replace(model, context_length=context), world)
    if not rate:
        return False, "off: this device's speed is not known (--compile forces it)"
    seconds_per_token = flops_per_token(model, context) / rate
    if problem.steps:
        steps_left = problem.steps - (saved.step if saved else 0)
        seconds = steps_left * problem.batch_size * context * seconds_per_token
    else:
        most_tokens = modern.MOST_EPOCHS * train_tokens if problem.recipe == "modern" else math.inf
        seconds = min(60 * (problem.minutes or 0), most_tokens * seconds_per_token)
    return compile_pays(seconds, 1 if options.script == "fsdp" else model.n_layers)


def _timed_kernels(
    options: Options, machine: Machine, world: World, saved: Checkpoint | None
) -> dict:
    precision = machine.precision
    where = f"{precision.hardware.name}, {precision.name}"
    if options.script == "orig" or machine.device is None:
        return {}
    if saved and world.gather(saved.timed.get("where") == where)[0]:
        return saved.timed  # another kernel would round differently
    gains = world.gather(timed_gains(precision) if world.is_main else {})[0]
    return {"where": where, "gains": gains}


def acting_speedups(
    options: Options, model: ModelConfig, machine: Machine, compiles: bool, gains: dict
) -> Speedups:
    """The defaults and the flags, less those that would have nothing to act on in this run."""
    precision = machine.precision
    on = replace(default_speedups(precision, gains=gains), compile=compiles)
    if options.tuned_kernels is False:
        on = replace(on, **dict.fromkeys(ONLY_AS_KERNELS, False))
    on = replace(on, **requested_speedups(options, precision))
    head_dim, dropout = model.head_size, model.drop_rate * (model.arch == "gpt2")
    fused = on.fused_attention and fuses_attention(precision, machine.device, head_dim, dropout)
    recomputed_anyway = on.compile or on.activation_checkpointing
    # Recomputing a layer reads the random generator's state, which a CUDA graph cannot record.
    can_record = options.script == "train" and not (
        on.activation_checkpointing or on.recompute_gelu or options.instructions
    )
    is_whole = options.script != "fsdp"  # 03 gathers each block once a pass, in its own dtype
    return replace(
        on,
        fused_attention=fused,
        reuse_memory=reuses_memory(options, precision),
        cuda_graphs=on.cuda_graphs and can_record,
        fast_dropout=on.fast_dropout and model.drop_rate > 0,
        recompute_gelu=on.recompute_gelu
        and model.arch == "gpt2"
        and not (recomputed_anyway or model.lora_rank),
        cast_frozen=on.cast_frozen and bool(model.lora_rank) and is_whole,
        share_prefix=on.share_prefix
        and bool(options.instructions)
        and is_whole
        and not (recomputed_anyway or model.drop_rate),
    )
