"""The lines that a run begins with."""

import platform
from collections.abc import Container, Iterable, Sequence

import torch

from .. import __version__
from ..config import Speedups
from ..copying import LONG_EVERY, PIECES
from ..edits.record import Edits
from ..edits.report import edit_rows, kernel_rows, left_off_rows, speedups_in
from ..formats.hf_config import FAMILIES
from ..fp8 import describe_fp8
from ..measure.audit import Audit
from ..measure.flops import adapter_weights, parameters_of
from ..measure.probe import probe_report
from ..model import GPTModel
from ..planning.values import Plan
from ..text.chat.dataset import InstructionSet, marked_text

# The labels of the rows that come last, under "How it is computed".
DETAILS = {"Batch", "Tensor cores", "Weight dtype", "TF32", "Loss scaling", "Measured"}
DETAILS |= {"fp8 layers", "Speed-ups", "Runs", "Kernels", "Compile"}
OUTSIDE_THE_MODEL = {"fused_optimizer", "pin_memory", "reuse_memory", "compile", "cuda_graphs"}
OUTSIDE_THE_MODEL |= {"tuned_kernels"}


def row(label: str, text: object) -> str:
    return f"{label:<14} " + str(text).replace("\n", "\n" + " " * 15)


def as_rows(rows: Iterable[tuple[str, object]]) -> str:
    """A row with no text is left out."""
    return "\n".join(row(label, text) for label, text in rows if text)


def versions() -> dict[str, str]:
    return {
        "gptspeed": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "system": f"{platform.system()} {platform.machine()}",
    }


def opening_report(
    plan: Plan,
    model: GPTModel,
    audit: Audit,
    edits: Edits | None = None,
    warnings: Sequence[str] = (),
) -> str:
    cfg, precision, world = plan.cfg, plan.precision, plan.world
    wanted = {name for name, on in vars(cfg.speedups).items() if on}
    left_off = wanted - OUTSIDE_THE_MODEL - speedups_in(model)
    rows = [
        *problem_rows(plan, parameters_of(model), world.size),
        *precision.rows(),
        ("Measured", audit.describe(precision)),
        ("fp8 layers", describe_fp8(model) if precision.name == "fp8" else ""),
        ("Speed-ups", speedup_names(cfg.speedups, left_off)),
        *kernel_rows(model),
        ("Kernels", timing_line(plan.timed)),
        ("Run folder", plan.folder.path),
        *example_rows(plan),
        *edit_rows(model, edits or Edits()),
        *left_off_rows(model, left_off),
        ("Warning", probe_report(precision, world.device, cfg.speedups.onednn)),
        ("Note", world.note),
        *[("Warning", warning) for warning in warnings],
        *plan.notes,
    ]
    first = as_rows(pair for pair in rows if pair[0] not in DETAILS)
    details = as_rows(pair for pair in rows if pair[0] in DETAILS)
    return f"{first}\n\nHow it is computed:\n{details}"


def example_rows(plan: Plan) -> list[tuple[str, str]]:
    if not isinstance(plan.data.dataset, InstructionSet):
        return []
    about = "the first record, as the model sees it. It learns only what is inside [[ ]]:"
    return [("Example", f"{about}\n{marked_text(plan.data.dataset.train[0], plan.tokenizer)}")]


def problem_rows(plan: Plan, parameters: int, ranks: int) -> list[tuple[str, str]]:
    cfg, dataset = plan.cfg, plan.data.dataset
    shape, corpus = cfg.model, dataset.corpus
    passes = cfg.batch_size // ranks // cfg.micro_batch_size
    division = f"in {passes} passes of {cfg.micro_batch_size}" if passes > 1 else "in one pass"
    division += f" on each of {ranks} ranks" if ranks > 1 else ""
    epochs = cfg.steps * cfg.batch_size / dataset.sequences(cfg.context_length)
    length = f"{cfg.steps:,} steps ({float(f'{epochs:.2g}'):g} epochs)"
    length = f"{cfg.minutes:g} minute(s)" if plan.steps_are_a_guess else length
    decay = f", {cfg.schedule} decay" if cfg.schedule in ("cosine", "linear") else ""
    traits = f", {FAMILIES[shape.arch]}'s blocks" if shape.arch in FAMILIES else ""
    traits += ", tied head" if shape.tie_head else ""
    tricks = ", shared spelling" if cfg.share_spelling else ""
    tricks += ", taught to copy" if cfg.teach_copying else ""
    tricks += ", averaged weights" if cfg.average_weights else ""
    tricks += f", logits softened by {cfg.soften:g} at the end" if cfg.soften < 1 else ""
    adapters = adapter_weights(shape)
    lora = f"those are frozen, and {adapters:,} more learn, in adapters of rank {shape.lora_rank}"
    data = f"{corpus.label}: {len(corpus.tokens):,} tokens ({cfg.tokenizer})"
    batch = f"{cfg.batch_size} x {cfg.context_length} tokens"
    if cfg.teach_copying:
        short = f"{cfg.batch_size * PIECES} x {cfg.context_length // PIECES}"
        division += f". Of every {LONG_EVERY} steps, {LONG_EVERY - 1} have {short} instead"
    if cfg.instructions:
        mean, longest = dataset.lengths(cfg.context_length)
        batch = f"{cfg.batch_size} records of about {mean:.0f} tokens (the longest has {longest:,})"
        data = (
            f"{corpus.label}: {len(dataset.train):,} records to train on and "
            f"{len(dataset.validation):,} to validate on. Answers are {dataset.scored_share:.0%} "
            "of the tokens"
        )
    name = cfg.preset or cfg.init_from or cfg.recipe
    size = f"{shape.n_layers} layers, {shape.n_heads} heads, width {shape.emb_dim}"
    regularisation = f"weight decay {cfg.weight_decay:g}, dropout {shape.drop_rate:g}"
    return [
        ("Model", f"{name}: {parameters - adapters:,} parameters, {size}{traits}"),
        ("LoRA", lora if adapters else ""),
        ("Data", "\n".join([data, *dataset.notes])),
        ("Batch", f"{batch} a step, {division}"),
        ("Training", f"{length}, {cfg.optimizer} at {cfg.lr:g}{decay}, {regularisation}{tricks}"),
    ]


def speedup_names(speedups: Speedups, left_off: Container[str] = ()) -> str:
    names = [name for name, on in vars(speedups).items() if on and name not in left_off]
    return ", ".join(names).replace("_", "-") or "none"


def timing_line(timed: dict) -> str:
    return ", ".join(
        f"{name.replace('_', '-')} was timed at {gain:.2f}x the speed of the plain form"
        for name, gain in timed.get("gains", {}).items()
    )
