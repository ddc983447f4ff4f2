"""From flags to a run that is ready to start: its settings, its text and its folder."""

import importlib.util
from argparse import Namespace
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import torch

from ..config import RunConfig
from ..data import TrainingData
from ..distributed import World
from ..formats.checkpoint import Checkpoint, has_checkpoint, load_latest
from ..formats.metrics import read_metrics
from ..measure.probe import LONG_SUM, check_long_matmuls, check_loss_scaler
from ..measure.tasks import Task, load_task
from ..model import State
from ..precision import Precision
from ..support.errors import UserError
from ..text.tokenizer import Tokenizer
from .design import design_run
from .machine import Machine
from .options import flags_in
from .resume import repeating_flags, start_again
from .runfolder import RunFolder
from .speedups import requested_speedups


@dataclass(frozen=True)
class Output:
    """The flags that concern this process alone, and not what the run learns."""

    script: str
    out: Path | None
    no_save: bool
    prompt: str
    sample_tokens: int
    profile: bool
    tensorboard: bool
    wandb: bool
    micro_batch_size: int | None  # as given: only a default may be halved
    keywords: bool  # they came from gptspeed.train, not from a command line


@dataclass
class Plan:
    args: Namespace  # as given
    cfg: RunConfig
    precision: Precision
    world: World
    folder: RunFolder
    tokenizer: Tokenizer
    data: TrainingData
    weights: State | None  # to start from; None for a fresh model
    saved: Checkpoint | None  # of the run that is being resumed
    compile_reason: str
    notes: list[tuple[str, str]] = field(default_factory=list)  # rows for the report
    timed: dict = field(default_factory=dict)
    task: Task | None = None
    estimated_bytes: int | None = None
    fell_back: bool = False  # on the checkpoint before the last

    @property
    def output(self) -> Output:
        return Output(**{f.name: getattr(self.args, f.name, None) for f in fields(Output)})  # type: ignore[arg-type]


def plan_run(args: Namespace, precision: Precision, world: World) -> Plan:
    _refuse_what_cannot_work(args, precision)
    if precision.hardware.is_gpu:  # an earlier run in this process may have taken more
        torch.accelerator.reset_peak_memory_stats(world.device)
    folder = RunFolder(args.out.expanduser(), world) if args.out else None
    try:
        saved, warning = _open_for_resume(folder, args) if folder else (None, "")
        dry_run = bool(saved and saved.cfg.dry_run)
        if folder and args.resume and (dry_run or not saved):
            saved, (args, warning) = None, _start_again(folder, args, saved)
        design = design_run(args, Machine.of(precision, world), world, saved)
        cfg = design.cfg
        check_loss_scaler(precision, world.device, cfg.speedups.fused_optimizer)
        if max(cfg.model.vocab_size, cfg.micro_batch_size * cfg.context_length) >= LONG_SUM:
            with world.fail_together():
                check_long_matmuls(precision, world.device)
        with world.fail_together(patient=True):
            task = load_task(cfg.task, cfg.task_data, design.tokenizer) if cfg.task else None
        _check_ranks_agree(cfg, design.dataset.fingerprint, precision, world)
        name = cfg.preset or ("fine-tuned" if cfg.init_from else cfg.recipe)
        folder = folder or RunFolder.new(name, world)
        if not saved and not dry_run:
            folder.claim()
            # Again, now that no other run can step in. One may have saved here in the meantime.
            folder.refuse_to_overwrite(args.resume and not has_checkpoint(folder.path))
        if dry_run:
            folder.discard_dry_run()
        folder.write_config(repeating_flags(cfg, args))
    except BaseException:
        if folder:
            folder.release()
        raise
    return Plan(
        *(args, cfg, precision, world, folder, design.tokenizer),
        *(TrainingData(design.dataset, cfg, world), design.weights, saved, design.compile_reason),
        notes=[("Warning", warning), *design.notes, ("Warning", _drive_warning(folder.path, args))],
        timed=design.timed,
        task=task,
        estimated_bytes=design.estimated_bytes,
        fell_back=bool(saved and warning),
    )


def _refuse_what_cannot_work(args: Namespace, precision: Precision) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(args, package) and not importlib.util.find_spec(package):
            raise UserError(f"--{package} needs its package: pip install {package}")
    requested_speedups(args, precision)
    if args.script != "train" and args.cuda_graphs:
        raise UserError("--cuda-graphs works only in 01, on one GPU. Leave it out.")
    if args.script == "fsdp" and precision.hardware.backend == "mps":
        raise UserError("03 cannot shard on MPS. Use 01, or add --device cpu.")


def _drive_warning(folder: Path, args: Namespace) -> str:
    if args.no_save or not folder.resolve().is_relative_to("/content/drive"):
        return ""
    return (
        "Google Drive keeps each replaced checkpoint in its trash, where it counts against your "
        "quota. Empty the trash now and then, or train on Colab's own disk and copy the folder"
    )


def _open_for_resume(folder: RunFolder, args: Namespace) -> tuple[Checkpoint | None, str]:
    folder.refuse_to_overwrite(args.resume)
    if not folder.world.gather(has_checkpoint(folder.path))[0]:
        return None, ""
    folder.claim()
    with folder.world.fail_together(patient=True):
        saved, warning = load_latest(folder.path, mapped=args.script == "fsdp")
    return saved, warning


def _start_again(
    folder: RunFolder, args: Namespace, dry_run: Checkpoint | None
) -> tuple[Namespace, str]:
    note = f"{folder.path} {'holds only a dry run' if dry_run else 'has no checkpoint'}: "
    note += "starting from step 0, with "
    if folder.world.gather(folder.config.is_file())[0]:
        return start_again(args, flags_in(folder.config)), note + "the settings in its config.toml"
    if dry_run:
        return start_again(args, repeating_flags(dry_run.cfg, args)), note + "its settings"
    return args, note + "only the flags given now" if read_metrics(folder.path) else ""


def _check_ranks_agree(cfg: RunConfig, data: str, precision: Precision, world: World) -> None:
    mine = asdict(cfg) | {"data": data, "precision": precision.name}
    for local in ("tokenizer", "init_from", "speedups", "val_data", "task_data"):
        del mine[local]  # paths and CPUs may differ by machine
    everyone = world.gather(mine)
    for rank, theirs in enumerate(everyone):
        if different := [name for name in mine if theirs[name] != everyone[0][name]]:
            raise UserError(
                f"Rank {rank} and rank 0 differ in: {', '.join(different)}. Give every machine the "
                "same command and the same --data files, from a shared disk or as exact copies."
            )
