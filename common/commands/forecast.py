"""What a run would do, and whether it would fit, without training. plan.py prints it."""

from dataclasses import replace
from itertools import count

from ..building.architectures import initial_model
from ..config import RunConfig
from ..display.report import as_rows, example_rows, problem_rows, speedup_names, timing_line
from ..distributed import one_process
from ..flags.options import Options
from ..kernels.apply import apply_speedups
from ..measure import flops
from ..measure.cards import card_bytes, described_peak, find_card
from ..measure.memory import gigabytes, total_bytes
from ..optim import build_optimizer
from ..planning.defaults import fill_minutes
from ..planning.modern import most_steps
from ..planning.plan import batches_of, design_run
from ..planning.speedups import tune_allocator
from ..planning.timing import ASSUMED_MFU, Machine, seconds_per_call, seconds_per_update, trial_pass
from ..planning.values import Plan
from ..precision import choose_precision, detect_hardware
from ..support.errors import UserError, is_out_of_memory, printable

TRIAL_SECONDS = 3


def forecast(
    options: Options, card: str | None, memory_gb: float | None, ranks: int
) -> tuple[dict, str]:
    """The figures, and the same as text. With no `card`, they are for this machine."""
    with one_process("cpu" if card else options.device) as world:
        hardware = find_card(card) if card else detect_hardware(world.device)
        precision = choose_precision(hardware, options.precision)
        if not card:
            precision.apply()
            tune_allocator(options, precision)
        memory = int((memory_gb or 0) * 1e9)
        memory = memory or (card_bytes(hardware) if card else total_bytes(world.device))
        memory //= ranks if hardware.backend == "cpu" else 1
        machine = Machine(precision, memory, ranks, None if card else world.device)
        return _describe(design_run(options, machine, world), machine)


def _describe(plan: Plan, machine: Machine) -> tuple[dict, str]:
    cfg, options, dataset, notes = plan.cfg, plan.options, plan.data.dataset, plan.notes
    needs, seconds, basis = plan.estimated_bytes, 0.0, ""
    if machine.device and not options.loop.sharded and needs <= total_bytes(machine.device):
        seconds, basis = _time_a_step(plan, machine)
    step_flops = flops.flops_per_step(cfg, dataset)
    if plan.steps_are_a_guess:
        a_step = seconds or 60 * step_flops / machine.flops_in(1, cfg.model, plan.world)
        cfg, about_the_length = fill_minutes(cfg, options, dataset, a_step)
        plan = replace(plan, cfg=cfg, steps_are_a_guess=False)
        notes += (("Length", about_the_length),)
    if cfg.minutes and cfg.steps < most_steps(cfg, dataset):
        hours, basis = [cfg.minutes / 60] * 2, "as --minutes asks"
    elif seconds:
        hours = [seconds * cfg.steps / 3600] * 2
    else:
        hours, basis = _assumed_hours(cfg.steps * step_flops, cfg.model.emb_dim, machine)
    parameters = flops.count_parameters(cfg.model)
    if plan.edit:
        parameters = flops.parameters_of(initial_model(cfg, plan.weights, plan.edit))
    disk = 0 if options.no_save else _disk_bytes(cfg)
    settings = ("preset", "steps", "context_length", "batch_size", "micro_batch_size", "precision")
    result = {name: getattr(cfg, name) for name in settings} | {
        "lr": cfg.lr,
        "minutes": cfg.minutes,
        "data_fingerprint": dataset.fingerprint,
        "parameters": parameters,
        "tokens": round(cfg.steps * cfg.batch_size * dataset.lengths(cfg.context_length)[0]),
        "ranks": machine.ranks,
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
    each = "for each rank, sharded" if options.loop.sharded else "for each rank"
    length = " to ".join(dict.fromkeys(map(duration, hours)))
    available = gigabytes(machine.memory_bytes)
    rows = [
        ("Device", f"{machine.ranks} x {machine.precision.hardware.name}{described}"),
        ("Compute dtype", f"{machine.precision.name}: {machine.precision.reason}"),
        *problem_rows(plan, parameters, machine.ranks),
        *example_rows(plan),
        ("Tokens", f"{result['tokens']:,} in all"),
        ("Speed-ups", speedup_names(cfg.speedups)),
        ("Kernels", timing_line(plan.timed)),
        ("Memory", f"about {gigabytes(needs)} of {available} {each} (estimated)"),
        ("Disk", f"up to {gigabytes(disk)} in the run folder"),
        ("Time", f"{length} of training: {basis}" if hours else basis),
        *notes,
    ]
    return result, printable(as_rows(rows))


def _time_a_step(plan: Plan, machine: Machine) -> tuple[float, str]:
    """Seconds, and what was timed: the passes of one rank, and apart from them the optimizer."""
    cfg, precision, world, steps = plan.cfg, plan.precision, plan.world, count(1)
    data = batches_of(plan.data.dataset, replace(cfg, batch_size=cfg.micro_batch_size), world, plan)
    model = initial_model(cfg, edit=plan.edit)
    apply_speedups(model, replace(cfg.speedups, compile=False), precision, bool(cfg.instructions))

    def one_pass() -> None:
        trial_pass(model, *data.micro_batches(next(steps))[0], precision)
        model.zero_grad()

    try:
        model.to(world.device)
        seconds = seconds_per_call(one_pass, TRIAL_SECONDS, world)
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


def _assumed_hours(work: float, width: int, machine: Machine) -> tuple[list[float], str]:
    """The shortest and the longest that is expected, and what that rests on."""
    if not (peak := described_peak(machine.precision)):
        return [], "unknown: no step was timed, and this device's peak is not known"
    low, high = ASSUMED_MFU
    basis = f"assuming an MFU of {low:.0%} to {high:.0%} of {peak / 1e12:g} TFLOP/s"
    basis += ". Expect so small a model to take longer" if width < 768 else ""
    return [work / (mfu * peak * machine.ranks) / 3600 for mfu in (high, low)], basis


def _disk_bytes(cfg: RunConfig) -> int:
    """Two checkpoints and best.pt, and a third checkpoint while it is being written."""
    weights = 4 * (flops.adapter_weights(cfg.model) or flops.count_parameters(cfg.model))
    under_muon = 4 * flops.block_matrix_weights(cfg.model) if cfg.optimizer == "muon" else 0
    checkpoint = 3 * weights - min(under_muon, weights)
    return 3 * checkpoint + weights * (1 + (cfg.keep_every and cfg.steps // cfg.keep_every))


def duration(hours: float) -> str:
    if hours >= 1.5:
        return f"{hours:,.1f} hours"
    return f"{hours * 60:.0f} minutes" if hours * 60 >= 1.5 else f"{hours * 3600:.2g} seconds"
