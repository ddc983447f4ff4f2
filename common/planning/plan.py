"""From Options to a run that is ready to start: its settings, its text and its folder."""

import importlib.util
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch

from ..config import RunConfig
from ..copying import CopyingData
from ..data import TrainingData
from ..distributed import World
from ..flags.options import Options
from ..formats.checkpoint import Checkpoint, has_checkpoint, load_latest
from ..formats.runfolder import RunFolder
from ..instructions import training_data
from ..measure.flops import flops_per_step
from ..measure.probe import LONG_SUM, check_long_matmuls, check_loss_scaler
from ..measure.tasks import load_task
from ..precision import Precision
from ..support.errors import UserError
from ..text.chat.dataset import open_instructions
from ..text.corpus import find_sources
from ..text.dataset import Dataset, open_dataset
from ..text.request import DataRequest
from ..text.volume import training_bytes
from . import modern, resume, speedups
from .defaults import absolute, choose_settings, choose_shape, fill_minutes, given_batch
from .memory import MemoryModel
from .start import choose_start, protect_base_models, ready_for, resumed_start
from .timing import CPU_FLOPS_PER_SECOND, Machine
from .values import Plan, Start

DEMO = "demo"  # as --data
# What compiling one block takes, and the share of a step that it saves: see docs/performance.md.
COMPILE_SECONDS, COMPILE_SAVES = 15, 0.14
ON_DRIVE = (
    "Google Drive keeps each replaced checkpoint in its trash, where it counts against your "
    "quota. Empty the trash now and then, or train on Colab's own disk and copy the folder"
)


def plan_run(options: Options, precision: Precision, world: World) -> Plan:
    _refuse_what_cannot_work(options, precision)
    folder = RunFolder(options.out.expanduser(), world) if options.out else None
    try:
        saved, warning = _open_for_resume(folder, options) if folder else (None, "")
        after_dry_run, resumed = bool(saved and saved.cfg.dry_run), None
        if folder and saved and not after_dry_run:
            asked = resume.recorded_flags(folder.path)
            if saved.base and options.lora == saved.base.get("asked_rank"):
                options = replace(options, lora=None)  # its adapters may have needed a higher one
            options = resume.inherit(options, saved.cfg, asked, world.size)
            with world.fail_together(patient=True):
                resumed = replace(resumed_start(options, saved), from_previous=bool(warning))
        elif folder and options.resume:
            options, warning = resume.start_again(options, folder, saved)
        options = _with_absolute_paths(options)
        plan = _checked(design_run(options, Machine.of(precision, world), world, resumed))
        name = plan.cfg.preset or ("fine-tuned" if plan.cfg.init_from else plan.cfg.recipe)
        folder = folder or RunFolder.new(name, world)
        on_drive = not options.no_save and folder.path.resolve().is_relative_to("/content/drive")
        notes = ("Warning", warning), *plan.notes, ("Warning", ON_DRIVE if on_drive else "")
        plan = replace(plan, folder=folder, notes=notes)
        with world.fail_together(patient=True):
            if world.is_main:
                protect_base_models(plan)
        if not saved:
            folder.claim()
            # Again, now that no other run can step in. One may have saved here in the meantime.
            folder.refuse_to_overwrite(options.resume and not has_checkpoint(folder.path))
        if after_dry_run:
            folder.discard_dry_run()
        folder.write_config(resume.repeating_flags(plan.cfg, options))
    except BaseException:
        if folder:
            folder.release()
        raise
    if precision.hardware.is_gpu:  # a timing or an earlier run may have taken more
        torch.accelerator.reset_peak_memory_stats(world.device)
    return plan


def _checked(plan: Plan) -> Plan:
    """Try the device, read the task and compare the ranks, before a folder is made."""
    cfg, precision, world = plan.cfg, plan.precision, plan.world
    check_loss_scaler(precision, world.device, cfg.speedups.fused_optimizer)
    with world.fail_together(patient=True):
        if max(cfg.model.vocab_size, cfg.micro_batch_size * cfg.context_length) >= LONG_SUM:
            check_long_matmuls(precision, world.device)
        task = load_task(cfg.task, cfg.task_data, plan.tokenizer) if cfg.task else None
    mine = asdict(cfg) | {"data": plan.data.dataset.fingerprint}
    for local in ("tokenizer", "init_from", "speedups", "val_data", "instructions", "task_data"):
        del mine[local]  # paths and CPUs may differ by machine
    everyone = world.gather(mine)
    for rank, theirs in enumerate(everyone):
        if different := [name for name in mine if theirs[name] != everyone[0][name]]:
            raise UserError(
                f"Rank {rank} and rank 0 differ in: {', '.join(different)}. Give every machine the "
                "same command and the same --data files, from a shared disk or as exact copies."
            )
    return replace(plan, task=task)


def design_run(
    options: Options, machine: Machine, world: World, resumed: Start | None = None
) -> Plan:
    """A plan with no folder of its own yet, so it can be made for a described machine too.

    Nothing is written but caches, and the quick refusals come before the slow work.
    """
    saved, precision = resumed.saved if resumed else None, machine.precision
    speedups.requested_speedups(options, precision)
    given_batch(options, options.context_length, machine.ranks)

    is_modern = options.recipe == "modern" and not saved  # a resumed run has its settings already
    with world.fail_together(patient=True):
        request, about_the_text = _data_request(options, resumed)
        text_bytes = training_bytes(request) if is_modern else 0
    budget = modern.choose_budget(options, text_bytes, machine, world) if is_modern else None
    vocab_size = modern.vocab_to_learn(options, budget)
    with world.fail_together(patient=True):
        start = resumed or choose_start(options, request, vocab_size)
    shortest = _check_shape(options, start, budget, machine)
    with world.fail_together(patient=True):
        if request.instructions:
            records = open_instructions(request, start.tokenizer, shortest)
            start = start if saved else ready_for(records, start)
            dataset: Dataset = records
        else:
            dataset = open_dataset(request, start.tokenizer, shortest, bool(vocab_size))
    if saved:
        resume.check_same_data(options, saved, dataset)

    cfg = choose_settings(options, start, request, dataset, budget, machine, world)
    if steps_are_a_guess := not cfg.steps:
        model = replace(cfg.model, context_length=cfg.context_length)
        rate = machine.flops_per_second(model, world) or CPU_FLOPS_PER_SECOND
        cfg, _ = fill_minutes(cfg, options, dataset, flops_per_step(cfg, dataset) / rate)
    elif saved:
        resume.check_not_past(options, cfg.steps, saved.step)

    timed, device, done = {}, machine.device, saved.step if saved else 0
    if options.loop.optimised and device is not None:
        timed = speedups.kernel_timings(precision, world, saved.timed if saved else {})
    flops_left = (cfg.steps - done) * flops_per_step(cfg, dataset)
    compiles, about_compiling = _should_compile(options, cfg, flops_left, machine, world)
    on = speedups.acting_speedups(options, cfg.model, precision, device, compiles, timed)
    on = replace(on, fused_attention=all(world.gather(on.fused_attention)))
    if device is not None:
        on, outcome = speedups.settle_compile(on, options.compile, precision, world)
        about_compiling = about_compiling if on.compile == compiles else outcome
    shape = cfg.model, dataset.lengths(cfg.context_length)[1], cfg.batch_size
    memory = MemoryModel(options, *shape, cfg.optimizer == "muon", machine)
    size, on, estimated_bytes, about_memory = memory.fit(on)
    cfg = replace(cfg, speedups=on, micro_batch_size=size)

    chose_the_size = not (options.preset or start.loaded or options.emb_dim)
    is_largest = budget and chose_the_size and budget.size[1:] == modern.SIZES[-1][1:]
    notes = (
        ("Compile", about_compiling),
        ("Warning", about_the_text),
        ("Note", modern.LARGEST_NOTE if is_largest else ""),
        ("Warning", about_memory),
        *_remarks(options, cfg),
    )
    folder, data = RunFolder(Path("runs"), world), batches_of(dataset, cfg, world, start)
    figures = timed, estimated_bytes, steps_are_a_guess
    return Plan(options, cfg, precision, world, folder, data, None, notes, *figures, **vars(start))


def batches_of(dataset: Dataset, cfg: RunConfig, world: World, start: Start) -> TrainingData:
    if cfg.teach_copying:
        return CopyingData(dataset, cfg, world, start.tokenizer)
    return training_data(dataset, cfg, world)


def _should_compile(
    options: Options, cfg: RunConfig, flops: float, machine: Machine, world: World
) -> tuple[bool, str]:
    """Whether compiling should save more time than it takes, and the report's line about that."""
    can_compile = all(world.gather(speedups.may_compile(machine.precision)))
    if options.compile is not None or not can_compile:
        return bool(options.compile), speedups.compile_line(bool(options.compile), options.compile)
    if cfg.instructions:
        return False, "off: records differ in length, and each length would be compiled anew"
    model = replace(cfg.model, context_length=cfg.context_length)
    if not (rate := machine.flops_per_second(model, world)):
        return False, "off: this device's speed is not known (--compile forces it)"
    saves = COMPILE_SAVES * flops / rate
    estimate = f"it should take about {COMPILE_SECONDS} s and save about {saves:,.0f} s"
    pays = saves > COMPILE_SECONDS
    return pays, f"on: {estimate}" if pays else f"off: {estimate} (--compile forces it)"


def _data_request(options: Options, resumed: Start | None) -> tuple[DataRequest, str]:
    """What to read, and a note if --data demo could not have its usual text."""
    request, saved = DataRequest.from_flags(options), resumed and resumed.saved
    request = replace(request, reader=saved.cfg.reader) if saved else request
    if list(request.data) != [DEMO] or Path(DEMO).exists():
        return request, ""
    if saved:
        return replace(request, data=tuple(saved.cfg.data)), ""
    try:
        find_sources(["tinyshakespeare"])
    except UserError as error:
        return replace(request, data=()), (
            "--data demo trains on the text that comes with Python, its language reference, in "
            f"place of Shakespeare. {error}"
        )
    return replace(request, data=("tinyshakespeare",)), ""


def _check_shape(
    options: Options, start: Start, budget: modern.Budget | None, machine: Machine
) -> int:
    """Refuse a hopeless size before the text is read. Returns the least that the context can be:
    if the preset is still open, a text too short for a longer context will get `tiny`."""
    model, context = choose_shape(options, start.loaded, start.tokenizer.vocab_size, budget)
    if not start.loaded and (options.preset or (machine.is_cpu and not budget)):
        model = replace(model, drop_rate=options.dropout or 0.0)
        batch = given_batch(options, context, machine.ranks) or machine.ranks
        muon = options.optimizer == "muon" if options.optimizer else bool(budget)
        on = speedups.acting_speedups(options, model, machine.precision, machine.device)
        MemoryModel(options, model, context, batch, muon, machine).fit(on)
    return context


def _with_absolute_paths(options: Options) -> Options:
    """So that the run resumes, and its config.toml repeats it, from any working directory."""
    init_from, task_data = options.init_from, options.task_data
    if init_from and not (init_from.startswith("gpt2") and Path(init_from).name == init_from):
        init_from = absolute(init_from)
    return replace(options, init_from=init_from, task_data=task_data and absolute(task_data))


def _refuse_what_cannot_work(options: Options, precision: Precision) -> None:
    for package, wanted in (("tensorboard", options.tensorboard), ("wandb", options.wandb)):
        if wanted and not importlib.util.find_spec(package):
            raise UserError(f"--{package} needs its package: pip install {package}")
    if options.loop.sharded and precision.hardware.backend == "mps":
        raise UserError("03 cannot shard on MPS. Use 01, or add --device cpu.")


def _remarks(options: Options, cfg: RunConfig) -> Iterator[tuple[str, str]]:
    """On settings that cannot do what they say."""
    if (options.lora or 0) < (rank := cfg.model.lora_rank):
        yield "Note", f"the adapters of {cfg.init_from} need rank {rank}, so the run has that"
    if cfg.warmup_steps > cfg.steps and not cfg.dry_run:
        cause = f"--warmup-steps {cfg.warmup_steps} is longer than the run"
        yield "Warning", f"{cause}, so the rate never reaches {cfg.lr:g}"
    if cfg.target_loss and not cfg.eval_every and not cfg.dry_run:
        cause = "--eval-every 0 evaluates only at the end"
        yield "Warning", f"{cause}, so --target-loss cannot end the run early"
    if cfg.target_loss and (cfg.average_weights or cfg.soften < 1):
        cause = "if --target-loss ends the run early"
        yield "Warning", f"{cause}, no weights are averaged and no logits softened"


def _open_for_resume(folder: RunFolder, options: Options) -> tuple[Checkpoint | None, str]:
    folder.refuse_to_overwrite(options.resume)
    if not folder.world.gather(has_checkpoint(folder.path))[0]:
        return None, ""
    folder.claim()
    with folder.world.fail_together(patient=True):
        return load_latest(folder.path, mapped=options.loop.sharded)
