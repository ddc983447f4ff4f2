"""Climb the ladder: time each rung against the one below it, count its step, and check its loss."""

import json
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import torch

from common.config import PRESETS
from common.display.plot import new_axes, save_chart
from common.measure.counts import COMPILED_NOTE, count_cells
from common.measure.memory import gigabytes, total_bytes
from common.measure.ratio import Ratio, paired_ratio
from common.precision import Hardware
from common.support.errors import UserError
from common.support.storage import write_text

from .climbing.rungs import (
    DEFAULT_RUN,
    Flags,
    Rung,
    Shape,
    as_words,
    build_rungs,
    find_rung,
    place_rungs,
)
from .launch import DDP, TUNED, Timings, progress, table
from .paired.turns import Contestant, started_script, take_turns, unresolved_note

__all__ = ["Flags", "Rung", "as_words", "build_rungs", "find_rung", "place_rungs"]  # as released

# How far a rung's losses may lie from those of the rung below, as a share of them. About ten times
# the gaps that rounding made on a CPU. TF32 and fp16 were never measured, and are given bf16's.
TOLERANCE = {"fp32": 2e-6, "tf32": 2e-4, "fp16": 2e-4, "bf16": 2e-4, "fp8": 1e-3}
TOLERANCE_STEPS = 6  # later, the runs' rounding errors have grown apart
MOST_SECONDS = 180  # A rung's turns end after so long, resolved or not.
TOTAL = "all together"


def climb_ladder(hardware: Hardware, device: torch.device, args: Namespace) -> None:
    only, shape = getattr(args, "only", None), shared_shape(hardware, device, args)
    args.batch = 1  # so a rung's batch_size says how many times its shape's batch it takes
    args.seconds = getattr(args, "seconds", None) or MOST_SECONDS
    rungs = build_rungs(hardware, args)
    chosen = [rungs[find_rung(only, [rung.name for rung in rungs])]] if only else rungs[1:]
    if only and chosen[0].blocked:
        raise UserError(f"{chosen[0].name} cannot be measured here: {chosen[0].blocked}.")
    args.out.mkdir(parents=True, exist_ok=True)

    results: list[dict] = []
    for rung in (rung for rung in chosen if not rung.blocked):
        try:
            lower, upper = measure(rung, shape, args)
            results += [upper] if results else [lower, upper]
        except UserError as error:
            if not results:
                raise
            rung.blocked = str(error)
            place_rungs(rungs, hardware, args.precision)  # the rungs above can do without it
    if not results:
        raise UserError("No rung is left to measure. Give --skip fewer words.")
    skipped = [{"name": rung.name, "skipped": rung.blocked} for rung in chosen if rung.blocked]
    total = None
    if not only:  # the gains come from different shapes, so their product would mean nothing
        top = next(rung for rung in reversed(rungs) if rung.kept and not rung.blocked)
        try:
            total = measure(
                replace(top, name=TOTAL, below=rungs[0], shape=DEFAULT_RUN), shape, args
            )[1]
        except UserError as error:
            skipped.append({"name": TOTAL, "skipped": str(error)})

    title = f"The ladder on {hardware.name}"
    record = {"title": title, "hardware": vars(hardware), "device": str(device)}
    as_json = json.dumps(record | {"rungs": results, "total": total, "skipped": skipped}, indent=1)
    write_text(args.out / "ladder.json", as_json)
    rows = [*results, total] if total else results
    draw(rows, title, args.out / "ladder.png")
    unresolved = [row["name"] for row in rows if not row["resolved"]]
    notes = unresolved_note(unresolved, args.seconds, args.rounds)
    notes += ["", f"Written: {args.out}: ladder.json, ladder.png"]
    if getattr(args, "json", False):
        print(as_json, flush=True)
        progress("\n".join(notes))
    else:
        print("", title, "", describe(rows + skipped), *notes, sep="\n", flush=True)
    if drifted := [row["name"] for row in rows if row["loss_matches"] is False]:
        raise UserError(
            f"The loss left that of the rung below at: {', '.join(drifted)}. Distrust those."
        )


def shared_shape(hardware: Hardware, device: torch.device, args: Namespace) -> Shape | None:
    """One shape for all rungs, if a flag asks for it, or on a GPU, which needs more work."""
    if not (args.preset or args.tokenizer or args.batch_size or hardware.is_gpu):
        return None
    preset = args.preset or "tiny"
    if hardware.is_gpu and not args.preset:  # two rungs are alive at once, of up to 14 GB at 124m
        preset = "124m" if total_bytes(device) > 30e9 else "small"
    context = PRESETS[preset].context_length
    batch = args.batch_size or (4 if context > 128 else 8)
    return Shape(preset, args.tokenizer or "gpt2", context, batch)


def measure(rung: Rung, shared: Shape | None, args: Namespace) -> tuple[dict, dict]:
    """The results of the rung below and of this one, both at this one's shape."""
    shape = replace(shared, dropout=rung.shape.dropout) if shared else rung.shape
    lower = _at_shape(replace(rung.below or rung, below=None), shape)
    upper = _at_shape(replace(rung, below=lower), shape)
    progress(f"{rung.name} ({shape})")
    with ExitStack() as stack:
        below, above = (_start(stack, each, args.device) for each in (lower, upper))
        with ExitStack() as only_to_count:
            sides = (lower, below), (upper, above)
            twins = [_in_sight(only_to_count, *side, args.device) for side in sides]
            counts = [_count(lower, twins[0]), _count(upper, twins[1])]
        for contestant in (below, above):
            contestant.warm_up(args.steps)
        ratio = take_turns(above, below, args.seconds, args.rounds)
        lower.timings, lower.losses = below.timings, below.losses()
        upper.timings, upper.losses = above.timings, above.losses()
    progress(f"  {ratio} from {ratio.pairs} pairs of turns")

    reference = lower.losses
    if upper.flags["batch_size"] != lower.flags["batch_size"]:  # other batches, so other losses
        same_batches = replace(lower, flags=lower.flags | {"batch_size": upper.flags["batch_size"]})
        with ExitStack() as stack:
            contestant = _start(stack, same_batches, args.device)
            contestant.run(min(TOLERANCE_STEPS, len(upper.losses)))
            reference = contestant.losses()
    first = judge(lower, lower, lower.losses) | counts[0]
    return first, judge(upper, lower, reference) | counts[1] | {"below": first}


def _in_sight(stack: ExitStack, rung: Rung, contestant: Contestant, device: str) -> Contestant:
    """The compiler and CUDA graphs hide their kernels, so such a step is counted without them."""
    if not (rung.flags["compile"] or rung.flags["cuda_graphs"]):
        return contestant
    flags = rung.flags | {"compile": False, "cuda_graphs": False}
    return _start(stack, replace(rung, flags=flags), device)


def _count(rung: Rung, contestant: Contestant) -> dict:
    contestant.run(1)  # The first step also makes AdamW's averages.
    return contestant.count(as_if_compiled=bool(rung.flags["compile"]))


def _at_shape(rung: Rung, shape: Shape) -> Rung:
    batch = shape.batch_size * int(str(rung.flags["batch_size"]))
    sizes = asdict(shape) | {"batch_size": batch, "micro_batch_size": batch // rung.ranks}
    flags = {"recipe": "book"} | rung.flags | sizes
    return replace(rung, flags=flags, shape=replace(shape, batch_size=batch), timings=Timings())


def _start(stack: ExitStack, rung: Rung, device: str) -> Contestant:
    script, words = DDP if rung.ranks > 1 else TUNED, [*as_words(rung.flags), "--device", device]
    tokens = rung.shape.batch_size * rung.shape.context_length
    return stack.enter_context(started_script(script, words, tokens, rung.ranks))


def judge(rung: Rung, baseline: Rung, reference: list[float]) -> dict:
    """The rung's turns were taken with those of the rung below it, or else with the baseline's."""
    result: dict = {"name": rung.name, "flags": as_words(rung.flags), "kept": rung.kept}
    if rung.blocked:
        return result | {"skipped": rung.blocked}
    below, ratio = rung.below or baseline, Ratio(1.0, 1.0, 1.0, 0)
    if below is not rung:
        ratio = paired_ratio(rung.timings.medians, below.timings.medians)
    pairs = list(zip(rung.losses, reference, strict=False))[:TOLERANCE_STEPS]
    gap = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    other_masks = rung.shape.dropout > 0 and below is not rung  # such losses do not compare
    return {
        **result,
        "shape": str(rung.shape),
        **rung.timings.as_json(),
        **asdict(ratio),
        "resolved": ratio.is_within(),
        "within_noise": below is not rung and ratio.low <= 1 <= ratio.high,
        "loss_gap": None if other_masks else gap,
        "loss_matches": None if other_masks else gap <= TOLERANCE[str(rung.flags["precision"])],
    }


def describe(results: list[dict]) -> str:
    ran = [r for r in results if "skipped" not in r]
    times, counts = [], []
    for r in ran:
        name = r["name"] + ("" if r["kept"] else " *")
        sides = [r["below"], r] if "below" in r else [r]
        gain = str(Ratio(r["gain"], r["low"], r["high"], r["pairs"])) if r["pairs"] else ""
        speed = " to ".join(f"{side['tokens_per_second']:,.0f}" for side in sides)
        memory = " to ".join(gigabytes(side["peak_memory_bytes"]) for side in sides)
        loss = "other dropout masks"
        if r["loss_gap"] is not None:
            loss = f"{'matches' if r['loss_matches'] else 'DIFFERS'} ({r['loss_gap']:.0e})"
        times.append((name, r["shape"], gain, speed, loss if r["pairs"] else ""))
        columns = zip(*map(count_cells, sides), strict=True)
        counts.append((name, *map(" to ".join, columns), memory.replace(" GB to", " to")))
    notes = [
        'Each "a to b" goes from the rung below to this one, both at this one\'s shape.',
        f'So the gains do not multiply. "{TOTAL}" is the top rung against the book\'s recipe.',
    ][: 1 + (ran[-1]["name"] == TOTAL)]
    if not all(r["kept"] for r in ran):
        notes += ["* Not 01's default here, so the next rung is measured without it."]
    if not all(r["counts_are_exact"] for r in ran):
        notes += [COMPILED_NOTE]
    compiled = [r for r in ran if r["compile_seconds"]][:1]
    notes += [
        f"Compiling took {r['compile_seconds']:.0f} s, which no gain includes." for r in compiled
    ]
    notes += [f"Not run: {r['name']} ({r['skipped']})" for r in results if "skipped" in r]
    timed = ("Rung", "Model, tokens, batch x context", "Gain (95% interval)", "Tokens/s", "Loss")
    counted = ("One step", "GFLOPs", "GB moved", "Kernels", "Peak memory")
    return "\n".join([table(timed, times), "", table(counted, counts), "", *notes])


def draw(results: list[dict], title: str, path: Path) -> None:
    ran = [r for r in results if r.get("pairs")]
    axes = new_axes(8, 1.2 + 0.4 * len(ran))
    for y, r in enumerate(ran):
        gain, colour = r["gain"], "C1" if r["name"] == TOTAL else "C0" if r["kept"] else "0.75"
        reach = [[gain - r["low"]], [r["high"] - gain]]
        axes.barh(y, gain - 1, left=1, xerr=reach, color=colour, ecolor="0.2")
        axes.text(max(r["high"], 1), y, f"  {gain:.2f}x", va="center", fontsize=8)
    axes.axvline(1, color="0.2", linewidth=0.8)
    axes.set_yticks(range(len(ran)), [f"{r['name']}\n{r['shape']}" for r in ran], fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlim(0.9 * min(1, *(r["low"] for r in ran)), 1.4 * max(1, *(r["high"] for r in ran)))
    axes.invert_yaxis()
    axes.set_xlabel("Gain on the rung below, with its 95% interval. Grey is not 01's default here.")
    axes.set_title(title, parse_math=False)
    save_chart(axes, path)
