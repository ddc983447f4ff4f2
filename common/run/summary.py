"""The end of a run: summary.json, the closing lines, the chart and a sample."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from ..display.plot import plot_runs
from ..display.report import as_rows, row, versions
from ..formats.checkpoint import BEST
from ..formats.metrics import FORMAT_VERSION, SUMMARY
from ..generate import Sampling, generate_answer, generate_text
from ..measure.audit import Audit
from ..measure.flops import flops_per_step, known_peak, parameters_of
from ..measure.memory import gigabytes, peak_bytes
from ..measure.probe import matmul_in, matmul_rate
from ..measure.timing import Clock
from ..model import GPTModel
from ..planning.values import Plan
from ..support.storage import write_text
from ..text.chat.dataset import shortened
from ..text.chat.template import Template

SHOWN_ANSWERS = 3
ABOUT_PRECISION = ("name", "tf32", "loss_scaling", "emulated")
VERDICTS = {
    "overfitted": "the run overfitted: validation loss rose while training loss fell. Use the best "
    "weights, or more text, fewer steps or more --dropout",
    "diverged": "the run diverged: training and validation loss both rose. Use the best weights, "
    "or a lower --lr",
}
LEAK = (
    "THE MODEL CAN CHEAT, so its losses cannot be trusted. Its logits depend on {}. Look for an "
    "edit that mixes positions or rows, such as a convolution that is padded on both sides, "
    "attention without its mask, or BatchNorm"
)


def close_run(
    plan: Plan, model: GPTModel, audit: Audit, clock: Clock, outcome: dict
) -> Iterator[str]:
    """Every rank calls this. Rank 0 writes the files, and is given the lines to print."""
    folder, tokens = plan.folder.path, plan.data.tokens_up_to(outcome["steps"])
    peak, peak_kind = max(plan.world.gather(peak_bytes(plan.world.device)))
    # A resumed run's average may span devices, so MFU is of this process's steps alone.
    use = _utilisation(plan, clock.recent_rate) if clock.laps else {"mfu": None}
    if not plan.world.is_main:
        return
    if not clock.laps and (folder / SUMMARY).exists():  # it describes the steps; this run has none
        more = "more --steps" if outcome["steps"] == plan.cfg.steps else "a lower --target-loss"
        yield f"That run has finished. Give {more} to extend it."
    else:
        summary = outcome | {
            "tokens": tokens,
            "tokens_per_second": tokens / clock.train_seconds,
            "train_seconds": clock.train_seconds,
            "other_seconds": clock.other_seconds,
            "peak_memory_bytes": peak,
            "estimated_bytes": plan.estimated_bytes,
            "recent_tokens_per_second": [count / seconds for count, seconds in clock.laps],
        }
        summary |= use | _describe_run(plan, model, audit)
        write_text(folder / SUMMARY, json.dumps(summary, indent=1))
        yield "\n" + _closing_report(summary, peak_kind, folder)
    plot_runs([folder], folder / "loss.png")
    if plan.options.sample_tokens and plan.cfg.instructions:
        yield from (row(label, text) for label, text in _answers(plan, model))
    elif plan.options.sample_tokens:
        yield row("Sample", _sample(plan, model))
    yield row("Written", f"{folder}: {', '.join(sorted(p.name for p in folder.glob('[!.]*')))}")


def _sample(plan: Plan, model: GPTModel) -> str:
    sampling = Sampling(temperature=0.8, top_k=40, seed=plan.cfg.seed)
    prompt, length = plan.options.prompt, plan.options.sample_tokens
    prompt = "" if plan.tokenizer.ids_only else prompt  # such a model knows no text
    pieces = generate_text(model.eval(), plan.tokenizer, prompt, length, sampling, plan.precision)
    return prompt + "".join(pieces)


def _answers(plan: Plan, model: GPTModel) -> Iterator[tuple[str, str]]:
    """The model's own answers to a few validation records, each beside the record's."""
    template, records = Template(plan.tokenizer), plan.data.validation
    for record in records[:: math.ceil(len(records) / SHOWN_ANSWERS)]:
        *before, wanted = record.messages
        start = model.eval(), plan.tokenizer, template.prompt(before), plan.options.sample_tokens
        pieces = generate_answer(*start, Sampling(), plan.precision)
        yield "Question", shortened(before[-1]["content"])
        yield "  the record", shortened(wanted["content"])
        yield "  the model", "".join(" [cut off]" if text is None else text for text in pieces)


def _utilisation(plan: Plan, tokens_per_second: float) -> dict:
    """MFU against the card's known peak, else against a matmul timed now, else none."""
    cfg, precision, device = plan.cfg, plan.precision, plan.world.device
    dataset = plan.data.dataset
    tokens_per_step = cfg.batch_size * dataset.lengths(cfg.context_length)[0]
    achieved = tokens_per_second / tokens_per_step * flops_per_step(cfg, dataset) / plan.world.size
    peak, basis = known_peak(precision), "the card's dense peak"
    if peak is None and not precision.emulated and precision.name != "fp8":
        peak = matmul_rate(matmul_in(precision, cfg.speedups.onednn), device, precision.dtype)
        basis = "a matmul rate measured just now"
    use = {"model_flops_per_second": achieved, "mfu": None}
    if peak is None or achieved > peak:  # then the measurement was disturbed, and is no limit
        return use
    return use | {"mfu": achieved / peak, "mfu_basis": f"{peak / 1e12:.3g} TFLOP/s, {basis}"}


def _describe_run(plan: Plan, model: GPTModel, audit: Audit) -> dict:
    """The part of summary.json that says what was run, and on what."""
    precision = plan.precision
    return {
        "format_version": FORMAT_VERSION,
        "corpus_tokens": len(plan.data.corpus.tokens),
        "parameters": parameters_of(model),
        "settings": asdict(plan.cfg),
        "versions": versions(),
        "hardware": asdict(precision.hardware)
        | {"ranks": plan.world.size, "threads": torch.get_num_threads()},
        "precision": {name: getattr(precision, name) for name in ABOUT_PRECISION}
        | {"dtype": str(precision.dtype), "measured_flop_shares": audit.shares()},
    }


def _closing_report(summary: dict, memory_kind: str, folder: Path) -> str:
    aside = ", ".join(f"{name} {time:.1f} s" for name, time in summary["other_seconds"].items())
    skipped = f"{summary['skipped_steps']} step(s), whose fp16 gradients overflowed"
    score = f"loss {summary['val_loss']:.4f} after {summary['steps']:,} steps"
    score += f": {summary['bits_per_byte']:.3f} bits a byte" if "bits_per_byte" in summary else ""
    best = ""
    if "best_step" in summary:  # a caller of release 0.1's close_run gives none
        best = f"step {summary['best_step']:,}, loss {summary['best_val_loss']:.4f}"
        best += f", kept as {folder / BEST}" if (folder / BEST).exists() else ""
    work = f"{summary['tokens']:,} tokens in {summary['train_seconds']:.1f} s of training"
    rows = [
        ("Validation", score),
        ("Best", best),
        ("Warning", VERDICTS.get(summary.get("verdict", ""))),
        ("WARNING", summary.get("leak") and LEAK.format(summary["leak"])),
        ("Speed", f"{summary['tokens_per_second']:,.0f} tokens/s: {work}"),
        ("Off the clock", aside),
        ("MFU", summary["mfu"] and f"{summary['mfu']:.0%} of {summary['mfu_basis']}"),
        ("Skipped", summary["precision"]["loss_scaling"] and skipped),
        ("Peak memory", f"{gigabytes(summary['peak_memory_bytes'])} ({memory_kind})"),
    ]
    return as_rows(rows)
