"""From the book's recipe to 01, one optimisation a rung. A rung is only a set of flags for 01."""

import json
from argparse import Namespace
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import torch

from common.config import PRESETS, Speedups
from common.display.plot import new_axes, save_chart
from common.flags.options import flag
from common.measure.memory import gigabytes, total_bytes
from common.planning.speedups import COMPILE_FROM_FLOPS, default_speedups, why_not
from common.precision import Hardware, PrecisionError, choose_precision
from common.support.errors import UserError
from common.support.storage import write_text

from .launch import DDP, TIMING_ONLY, TUNED, Timings, progress, table, train

# How far a rung's losses may lie from the baseline's, as a share of them. About ten times the
# gaps that rounding made on a CPU. TF32 and fp16 have never been measured, and are given bf16's.
TOLERANCE = {"fp32": 2e-6, "tf32": 2e-4, "fp16": 2e-4, "bf16": 2e-4, "fp8": 1e-3}
TOLERANCE_STEPS = 6  # later, the runs' rounding errors have grown apart
Flags = dict[str, object]


@dataclass
class Rung:
    name: str
    change: Flags
    kept: bool = True  # false for one that 01 leaves off here: the next rung steps over it
    ranks: int = 1
    flags: Flags = field(default_factory=dict)
    below: "Rung | None" = None  # what its gain is measured against
    blocked: str = ""
    timings: Timings = field(default_factory=Timings)
    losses: list[float] = field(default_factory=list)


def place_rungs(rungs: list[Rung], hardware: Hardware, request: str) -> None:
    """Stand each rung on the last kept one that can run, and block those that cannot act."""
    below = rungs[0]
    for rung in rungs[1:]:
        rung.below, rung.flags = below, below.flags | rung.change
        try:
            precision = choose_precision(hardware, str(rung.flags["precision"]))
        except PrecisionError as error:
            rung.blocked = str(error).partition(": ")[2].partition(". Use")[0]
            continue
        for switch in (f.name for f in fields(Speedups) if why_not(f.name, precision)):
            rung.flags[switch] = False  # such as oneDNN's fp32 matmuls, once they are bf16
            if rung.change.get(switch):
                rung.blocked = why_not(switch, precision)
        if precision.emulated and precision.name not in ("fp8", request):
            rung.blocked = f"{precision.name} is emulated on this device"
        if rung.kept and not rung.blocked:
            below = rung


def build_rungs(hardware: Hardware, args: Namespace) -> list[Rung]:
    start: Flags = {f.name: False for f in fields(Speedups)}
    start |= {"precision": "fp32", "batch_size": args.batch}
    rungs = [Rung("the book's recipe", {}, flags=start)]

    def climb(name: str, kept: bool = True, **change: object) -> None:
        skipped = any(word.lower() in name.lower() for word in args.skip)
        rungs.append(Rung(name, change, kept, blocked="left out by --skip" if skipped else ""))

    best = choose_precision(hardware, args.precision)
    in_fp32 = default_speedups(choose_precision(hardware, "fp32"))
    long_run = default_speedups(best, COMPILE_FROM_FLOPS)
    half = best.name if best.name in ("bf16", "fp16") else "bf16"
    climb("causal mask on the fly", mask_on_the_fly=True)
    climb("TF32", kept=best.tf32, precision="tf32")
    climb("fused AdamW", fused_optimizer=True)
    climb("pinned memory", pin_memory=True)
    climb("reuse freed memory", reuse_memory=True)
    climb("oneDNN matmuls", kept=in_fp32.onednn, onednn=True)
    climb(half, kept=best.name == half, precision=half)
    climb("native layers", native_layers=True)
    climb("fused attention", kept=long_run.fused_attention, fused_attention=True)
    climb("compile", kept=long_run.compile, compile=True)
    climb("vocabulary padding", pad_vocab=True)
    climb("chunked loss", kept=not long_run.compile, chunked_loss=True)
    climb("recompute GELU", kept=long_run.recompute_gelu, recompute_gelu=True)
    climb("CUDA graphs", cuda_graphs=True)
    climb("larger batch", batch_size=2 * args.batch)
    climb("fp8" if hardware.fp8 else "fp8, emulated", kept=False, precision="fp8")
    for ranks in args.ranks:
        climb(f"DDP, {ranks} ranks", kept=False, batch_size=2 * args.batch * ranks)
        rungs[-1].change["cuda_graphs"] = False
        rungs[-1].ranks = ranks
    place_rungs(rungs, hardware, args.precision)
    return rungs


def as_words(flags: Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        words += [flag(name, value)] if isinstance(value, bool) else [flag(name), str(value)]
    return words


def find_rung(word: str, names: list[str]) -> int:
    """The first rung, above the lowest, whose name has this word."""
    for index, name in enumerate(names):
        if index and word.lower() in name.lower():
            return index
    raise UserError(f"--only {word} names no rung. Choose from: {'; '.join(names[1:])}.")


def climb_ladder(hardware: Hardware, device: torch.device, args: Namespace) -> None:
    if not args.preset:  # the book's recipe needs about 14 GB at 124m
        args.preset = "124m" if total_bytes(device) > 14e9 else "small"
        args.preset = args.preset if hardware.is_gpu else "tiny"
    args.batch = args.batch_size or (4 if PRESETS[args.preset].context_length > 128 else 8)
    args.steps = args.steps or (30 if hardware.is_gpu else 6)
    shared = [*TIMING_ONLY, "--recipe", "book", "--dropout", 0, "--preset", args.preset]
    shared += ["--steps", args.steps, "--tokenizer", args.tokenizer, "--device", args.device]
    rungs = build_rungs(hardware, args)
    if only := getattr(args, "only", None):
        chosen = rungs[find_rung(only, [rung.name for rung in rungs])]
        if chosen.blocked:
            raise UserError(f"{chosen.name} cannot be measured here: {chosen.blocked}.")
        rungs = [replace(chosen.below or chosen, below=None), chosen]
        chosen.below = rungs[0]
    args.out.mkdir(parents=True, exist_ok=True)

    def run(flags: Flags, micro_batch: int, ranks: int = 1) -> tuple[dict, list[float]]:
        words = [*shared, *as_words(flags), "--micro-batch-size", micro_batch]
        summary = train(DDP if ranks > 1 else TUNED, words, ranks)
        return summary, [line["train_loss"] for line in summary["metrics"] if "train_loss" in line]

    for index in range(args.rounds):
        for number, rung in enumerate(rungs, start=1):
            if rung.blocked:
                continue
            progress(f"round {index + 1}/{args.rounds}, rung {number}/{len(rungs)}: {rung.name}")
            try:
                share = int(str(rung.flags["batch_size"])) // rung.ranks
                summary, rung.losses = run(rung.flags, share, rung.ranks)
                rung.timings.add(summary)
            except UserError as error:
                if rung is rungs[0] or only:
                    raise
                rung.blocked = str(error)
                if index == 0:  # the rungs above have no timings yet, and can do without it
                    place_rungs(rungs, hardware, args.precision)

    references = {rungs[0].flags["batch_size"]: rungs[0].losses}
    for rung in rungs:
        if not rung.blocked and (batch := rung.flags["batch_size"]) not in references:
            progress(f"the lowest rung at batch {batch}, to check the loss against")
            references[batch] = run(rungs[0].flags | {"batch_size": batch}, args.batch)[1]
    results = [
        judge(rung, rungs[0], references.get(rung.flags["batch_size"], [])) for rung in rungs
    ]
    title = f"{args.preset} on {hardware.name}, batch {args.batch}"
    record = {"title": title, "hardware": vars(hardware), "device": str(device), "rungs": results}
    write_text(args.out / "ladder.json", json.dumps(record, indent=1))
    draw(results, title, args.out / "ladder.png")
    print(f"\n{title}\n\n{describe(results)}\n\nWritten: {args.out}: ladder.json, ladder.png")
    if drifted := [r["name"] for r in results if r.get("loss_matches") is False]:
        raise UserError(f"The loss left the baseline's at: {', '.join(drifted)}. Distrust those.")


def judge(rung: Rung, baseline: Rung, reference: list[float]) -> dict:
    result: dict = {"name": rung.name, "flags": as_words(rung.flags), "kept": rung.kept}
    if rung.blocked:
        return result | {"skipped": rung.blocked}
    timings, below = rung.timings, (rung.below or rung).timings
    pairs = list(zip(rung.losses, reference, strict=True))[:TOLERANCE_STEPS]
    gap = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    apart = timings.spread[0] > below.spread[1] or timings.spread[1] < below.spread[0]
    return {
        **result,
        **timings.as_json(),
        "gain": timings.median / below.median,
        "within_noise": rung is not baseline and not apart,
        "total_gain": timings.median / baseline.timings.median,
        "loss_gap": gap,
        "loss_matches": gap <= TOLERANCE[str(rung.flags["precision"])],
    }


def describe(results: list[dict]) -> str:
    rows = [
        (
            r["name"] + ("" if r["kept"] else " *"),
            "{:,.0f} ({:,.0f} to {:,.0f})".format(r["tokens_per_second"], *r["spread"]),
            f"{r['gain']:.2f}x" + (", within noise" if r["within_noise"] else ""),
            f"{r['total_gain']:.2f}x",
            gigabytes(r["peak_memory_bytes"]),
            f"{r['compile_seconds']:.0f} s" if r["compile_seconds"] else "",
            f"{'matches' if r['loss_matches'] else 'DIFFERS'} ({r['loss_gap']:.0e})",
        )
        for r in results
        if "skipped" not in r
    ]
    header = ("Rung", "Tokens/s (range)", "Gain", "Total", "Peak memory", "Compile", "Loss")
    notes = ["* Not 01's default here, so the next rung is measured without it."]
    notes += [f"Not run: {r['name']} ({r['skipped']})" for r in results if "skipped" in r]
    return "\n".join([table(header, rows), "", *notes])


def draw(results: list[dict], title: str, path: Path) -> None:
    ran = [r for r in results if "skipped" not in r]
    axes = new_axes(8, 1.2 + 0.34 * len(ran))
    for y, r in enumerate(ran):
        speed, (low, high) = r["tokens_per_second"], r["spread"]
        colour = "C0" if r["kept"] else "0.75"
        axes.barh(y, speed, xerr=[[speed - low], [high - speed]], color=colour, ecolor="0.2")
        note = " (step within noise)" if r["within_noise"] else ""
        axes.text(high, y, f"  {r['total_gain']:.1f}x{note}", va="center", fontsize=8)
    axes.set_yticks(range(len(ran)), [r["name"] for r in ran])
    axes.set_xlim(0, 1.35 * max(r["spread"][1] for r in ran))
    axes.invert_yaxis()
    axes.set_xlabel("Tokens a second: median and range. Grey rungs are not 01's default here.")
    axes.set_title(title, parse_math=False)
    save_chart(axes, path)
