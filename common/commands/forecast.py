"""What a run would do, and whether it would fit, without training. plan.py prints it."""

from dataclasses import dataclass, replace
from itertools import count

import torch

from ..building.architectures import initial_model
from ..config import RunConfig
from ..display.report import example_rows, problem_rows, row, speedup_names, timing_line
from ..distributed import World, one_process
from ..flags.options import Options
from ..instructions import training_data
from ..kernels.apply import apply_speedups
from ..measure.cards import card_bytes, described_peak, find_card
from ..measure.flops import (
    adapter_weights,
    block_matrix_weights,
    count_parameters,
    flops_per_sequence,
    parameters_of,
)
from ..measure.memory import gigabytes, total_bytes
from ..optim import build_optimizer
from ..planning.defaults import fill_minutes
from ..planning.modern import most_steps
from ..planning.plan import Design, design_run
from ..planning.speedups import tune_allocator
from ..planning.timing import ASSUMED_MFU, Machine, seconds_per_call, seconds_per_update
from ..precision import choose_precision, detect_hardware
from ..support.errors import UserError, is_out_of_memory, printable

TRIAL_SECONDS = 3


@dataclass(frozen=True)
class Target:
    """The machine to plan for."""

    simulate: str | None = None
    memory_gb: float | None = None
    ranks: int = 1


def forecast(options: Options, target: Target) -> tuple[dict, str]:
    """The figures, and the same as text."""
    asked_bytes = int((target.memory_gb or 0) * 1e9)
    if target.simulate:
        hardware = find_card(target.simulate)
        memory = asked_bytes or card_bytes(hardware)
        memory //= target.ranks if hardware.backend == "cpu" else 1
        machine = Machine(choose_precision(hardware, options.precision), memory, target.ranks)
        return _forecast(options, machine, World(torch.device("cpu")))
    with one_process(options.device) as world:
        precision = choose_precision(detect_hardware(world.device), options.precision)
        precision.apply()
        tune_allocator(options, precision)
        memory = asked_bytes or total_bytes(world.device)
        memory //= target.ranks if world.device.type == "cpu" else 1
        return _forecast(options, Machine(precision, memory, target.ranks, world.device), world)


def _forecast(options: Options, machine: Machine, world: World) -> tuple[dict, str]:
    design = design_run(options, machine, world)
    cfg, needs, edit, notes = design.cfg, design.estimated_bytes, design.start.edit, design.notes
    can_time = machine.device is not None and not options.loop.sharded
    seconds, basis = 0.0, ""
    if can_time and needs <= total_bytes(world.device):
        seconds, basis = _time_a_step(design, machine, world)
    if design.steps_are_a_guess:
        flops = cfg.batch_size * flops_per_sequence(cfg.model, cfg.context_length, design.dataset)
        a_step = seconds or 60 * flops / machine.flops_in(1, cfg.model, world)
        cfg, about_the_length = fill_minutes(cfg, options, design.dataset, a_step)
        notes += (("Length", about_the_length),)
    if cfg.minutes and cfg.steps < most_steps(cfg, design.dataset):
        hours, basis = [cfg.minutes / 60] * 2, "as --minutes asks"
    elif seconds:
        hours = [seconds * cfg.steps / 3600] * 2
    else:
        hours, basis = _assumed_hours(cfg, design, machine)
    parameters = count_parameters(cfg.model)
    if edit:
        parameters = parameters_of(initial_model(cfg, design.start.weights, edit))
    disk = 0 if options.no_save else _disk_bytes(cfg)
    acting = {name for name, on in vars(cfg.speedups).items() if on}
    result = {
        "preset": cfg.preset,
        "parameters": parameters,
        "steps": cfg.steps,
        "tokens": round(cfg.steps * cfg.batch_size * design.dataset.lengths(cfg.context_length)[0]),
        "context_length": cfg.context_length,
        "batch_size": cfg.batch_size,
        "micro_batch_size": cfg.micro_batch_size,
        "ranks": machine.ranks,
        "precision": machine.precision.name,
        **vars(cfg.speedups),
        "estimated_bytes": needs,
        "available_bytes": machine.memory_bytes,
        "fits": needs <= machine.memory_bytes,
        "disk_bytes": disk,
        "hours": hours,
        "hours_basis": basis,
        "simulated": machine.device is None,
        "notes": [text for label, text in notes if text and label != "Compile"],
    }
    described = ": described, not measured" if machine.device is None else ""
    rows = [
        ("Device", f"{machine.ranks} x {machine.precision.hardware.name}{described}"),
        ("Compute dtype", f"{machine.precision.name}: {machine.precision.reason}"),
        *problem_rows(cfg, design.dataset, parameters, machine.ranks),
        *example_rows(design.dataset, design.start.tokenizer),
        ("Tokens", f"{result['tokens']:,} in all"),
        ("Speed-ups", speedup_names(acting) or "none"),
        ("Kernels", timing_line(design.timed)),
        (
            "Memory",
            f"about {gigabytes(needs)} of {gigabytes(machine.memory_bytes)} "
            f"for each rank{', sharded' if options.loop.sharded else ''} (estimated)",
        ),
        ("Disk", f"up to {gigabytes(disk)} in the run folder"),
        (
            "Time",
            " to ".join(dict.fromkeys(map(_duration, hours))) + f" of training: {basis}"
            if hours
            else basis,
        ),
        *notes,
    ]
    return result, printable("\n".join(row(label, text) for label, text in rows if text))


def _time_a_step(design: Design, machine: Machine, world: World) -> tuple[float, str]:
    """Seconds, and what was timed: the passes of one rank, and apart from them the optimizer."""
    cfg, precision = design.cfg, machine.precision
    one_pass = replace(cfg, batch_size=cfg.micro_batch_size)
    data, steps = training_data(design.dataset, one_pass, world), count(1)
    model = initial_model(cfg, edit=design.start.edit)
    apply_speedups(model, cfg.speedups, precision, bool(cfg.instructions))

    def forward_and_backward() -> None:
        with precision.autocast():
            loss = model(*data.micro_batches(next(steps))[0])
        loss.backward()
        model.zero_grad()

    try:
        model.to(world.device)
        seconds = seconds_per_call(forward_and_backward, TRIAL_SECONDS, world)
        update = seconds_per_update(build_optimizer(model, cfg, precision), world)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError("A trial pass ran out of memory. Lower --micro-batch-size.") from None
    seconds = seconds * (cfg.batch_size // machine.ranks // cfg.micro_batch_size) + update
    seconds *= machine.ranks if machine.is_cpu else 1  # they would share these cores
    left_out = {
        "the optimizer": not update,
        "communication": machine.ranks > 1,
        "compiling": cfg.speedups.compile,
        "CUDA graphs": cfg.speedups.cuda_graphs,
    }
    without = " or ".join(name for name, applies in left_out.items() if applies)
    basis = f"a step's passes{' and update' if update else ''} were timed here at {seconds:.3g} s"
    return seconds, f"{basis}, without {without}" if without else basis


def _assumed_hours(cfg: RunConfig, design: Design, machine: Machine) -> tuple[list[float], str]:
    """The shortest and the longest that is expected, and what that rests on."""
    if not (peak := described_peak(machine.precision)):
        return (
            [],
            "unknown: no step was timed, and this device's peak in this precision is not known",
        )
    flops = (
        cfg.steps
        * cfg.batch_size
        * flops_per_sequence(cfg.model, cfg.context_length, design.dataset)
    )
    low, high = ASSUMED_MFU
    small = ". Expect so small a model to take longer" if cfg.model.emb_dim < 768 else ""
    return (
        [flops / (mfu * peak * machine.ranks) / 3600 for mfu in (high, low)],
        f"assuming an MFU of {low:.0%} to {high:.0%} of {peak / 1e12:g} TFLOP/s{small}",
    )


def _disk_bytes(cfg: RunConfig) -> int:
    """Two checkpoints and best.pt, and a third checkpoint while it is being written."""
    weights = 4 * (adapter_weights(cfg.model) or count_parameters(cfg.model))
    under_muon = min(4 * block_matrix_weights(cfg.model), weights) if cfg.optimizer == "muon" else 0
    checkpoint = 3 * weights - under_muon
    return 3 * checkpoint + weights * (1 + (cfg.keep_every and cfg.steps // cfg.keep_every))


def _duration(hours: float) -> str:
    if hours >= 1.5:
        return f"{hours:,.1f} hours"
    return f"{hours * 60:.0f} minutes" if hours * 60 >= 1.5 else f"{hours * 3600:.2g} seconds"
