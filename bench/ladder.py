"""Climb the ladder: time each rung against the one below it, count its step, and check its loss."""

import json
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import torch

from common.config import PRESETS
from common.display.plot import new_axes, save_chart
from common.measure.counts import count_cells
from common.measure.memory import gigabytes, total_bytes
from common.measure.ratio import Ratio, paired_ratio
from common.precision import Hardware
from common.support.errors import UserError
from common.support.storage import write_text

from .climbing.rungs import Flags, Rung, as_words, build_rungs, footnotes, only_rung, place_rungs
from .climbing.rungs import find_rung as find_rung  # Release 0.2 had it here.
from .launch import DDP, TUNED, progress, table
from .paired.turns import MOST_SECONDS, Contestant, started_script, take_turns, unresolved_note

# How far a rung's losses may lie from those of the rung below, as a share of them. About ten times
# the gaps that rounding made on a CPU. TF32 and fp16 were never measured, and are given bf16's.
TOLERANCE = {"fp32": 2e-6, "tf32": 2e-4, "fp16": 2e-4, "bf16": 2e-4, "fp8": 1e-3}
TOLERANCE_STEPS = 6  # later, the runs' rounding errors have grown apart
TOTAL = "all together"


def climb_ladder(hardware: Hardware, device: torch.device, args: Namespace) -> None:
    args = Namespace(**{"only": None, "seconds": None, "json": False} | vars(args))
    args.seconds = args.seconds or MOST_SECONDS
    shape, args.batch = choose_shape(hardware, device, args)
    rungs = build_rungs(hardware, args)
    chosen = [only_rung(args.only, rungs)] if args.only else rungs[1:]
    args.out.mkdir(parents=True, exist_ok=True)

    total = Rung(TOTAL, {})  # The top rung against the lowest, which checks the gains' product.
    measured: dict[str, dict] = {}
    for rung in chosen if args.only else [*chosen, total]:
        if rung is total:
            total.flags = next(r for r in reversed(rungs) if r.kept and not r.blocked).flags
            total.below, total.blocked = rungs[0], "" if measured else "no rung has run"
        if rung.blocked:
            continue
        try:
            result = measure(rung, shape, args)
        except UserError as error:
            if not measured:
                raise
            rung.blocked = str(error)
            place_rungs(rungs, hardware, args.precision)  # The rungs above can do without it.
            continue
        # The machine drifts between rungs. So a time is that of the rung below, over the gain.
        below = measured.setdefault(result["below"]["name"], result["below"])
        if result["shape"] == below["shape"]:
            result["milliseconds"] = below["milliseconds"] / result["gain"]
        measured[rung.name] = result
    if not measured:
        raise UserError("No rung is left to measure. Give --skip fewer words.")
    skipped = [{"name": r.name, "skipped": r.blocked} for r in (*chosen, total) if r.blocked]

    rows = list(measured.values())
    title = f"The ladder on {hardware.name}: {rows[0]['shape']}"
    record: dict = {"title": title, "hardware": vars(hardware), "device": str(device)}
    record |= {"total": measured.pop(TOTAL, None), "rungs": [*measured.values()]}
    as_json = json.dumps(record | {"skipped": skipped}, indent=1)
    write_text(args.out / "ladder.json", as_json)
    draw(rows, title, args.out / "ladder.png")
    print(as_json if args.json else f"\n{title}\n\n{describe(rows + skipped)}", flush=True)
    unresolved = [row["name"] for row in rows if not row["resolved"]]
    notes = unresolved_note(unresolved, args.seconds, args.rounds)
    say = progress if args.json else print
    say("\n".join([*notes, f"Written: {args.out}: ladder.json, ladder.png"]))
    if drifted := ", ".join(row["name"] for row in rows if row["loss_matches"] is False):
        raise UserError(f"The loss left that of the rung below at: {drifted}. Distrust those.")


def choose_shape(hardware: Hardware, device: torch.device, args: Namespace) -> tuple[Flags, int]:
    """The flags that all rungs share, and the batch. Off a GPU, they are the chapter's."""
    preset, context, batch = args.preset, 1024, 1
    if hardware.is_gpu and not preset:  # Two rungs are alive at once, of up to 14 GB at 124m.
        preset = "124m" if total_bytes(device) > 30e9 else "small"
    if preset:
        context = PRESETS[preset].context_length
        batch = 4 if context > 128 else 8
    shape: Flags = {"recipe": "book", "preset": preset or "tiny", "context_length": context}
    return shape | {"tokenizer": args.tokenizer or "gpt2"}, args.batch_size or batch


def measure(rung: Rung, shape: Flags, args: Namespace) -> dict:
    """The rung's result, with that of the rung below from the same turns."""
    assert rung.below
    lower = replace(rung.below, below=None, flags=shape | rung.below.flags)
    upper = replace(rung, below=lower, flags=shape | rung.flags)
    lower.flags["dropout"] = upper.flags["dropout"]
    progress(f"{rung.name} ...")
    with _started(lower, args.device) as below, _started(upper, args.device) as above:
        counts = _count(lower, below, args.device), _count(upper, above, args.device)
        below.warm_up(args.steps)
        above.warm_up(args.steps)
        ratio = take_turns(above, below, args.seconds, args.rounds)
        lower.timings, lower.losses = below.timings, below.losses()
        upper.timings, upper.losses = above.timings, above.losses()
    progress(f"  {ratio}, to {upper.timings.median:,.0f} tokens/s, from {ratio.pairs} pairs")

    reference, batch = lower.losses, upper.flags["batch_size"]
    if batch != lower.flags["batch_size"]:  # Other batches have other losses.
        with _started(lower, args.device, batch_size=batch) as same_batches:
            same_batches.run(TOLERANCE_STEPS)
            reference = same_batches.losses()
    first = judge(lower, lower, lower.losses) | counts[0] | _size(lower)
    return judge(upper, lower, reference) | counts[1] | _size(upper) | {"below": first}


def _started(rung: Rung, device: str, **changes: object) -> AbstractContextManager[Contestant]:
    flags: dict = rung.flags | changes | {"device": device}
    flags["micro_batch_size"] = flags["batch_size"] // rung.ranks
    script, tokens = DDP if rung.ranks > 1 else TUNED, flags["batch_size"] * flags["context_length"]
    return started_script(script, as_words(flags), tokens, rung.ranks)


def _count(rung: Rung, contestant: Contestant, device: str) -> dict:
    """The compiler and CUDA graphs hide their kernels, so such a step is counted without them."""
    hidden, same = rung.flags["compile"] or rung.flags["cuda_graphs"], nullcontext(contestant)
    with _started(rung, device, compile=False, cuda_graphs=False) if hidden else same as counted:
        counted.run(1)  # The first step also makes AdamW's averages.
        return counted.count(as_if_compiled=bool(rung.flags["compile"]))


def _size(rung: Rung) -> dict:
    flags: dict = rung.flags
    batch, context = flags["batch_size"], flags["context_length"]
    shape = f"{flags['preset']}, {Path(flags['tokenizer']).name}, {batch} x {context}"
    shape += f", dropout {flags['dropout']}" if flags["dropout"] else ""
    return {"shape": shape, "milliseconds": 1000 * batch * context / rung.timings.median}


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
    other_masks = rung.flags.get("dropout") and below is not rung  # such losses do not compare
    return {
        **result,
        **rung.timings.as_json(),
        **asdict(ratio),
        "resolved": ratio.is_within(),
        "within_noise": below is not rung and ratio.low <= 1 <= ratio.high,
        "loss_gap": None if other_masks else gap,
        "loss_matches": None if other_masks else gap <= TOLERANCE[str(rung.flags["precision"])],
    }


def describe(results: list[dict]) -> str:
    ran, rows = [r for r in results if "skipped" not in r], []
    for r in ran:
        name = r["name"] if r["shape"] == ran[0]["shape"] else f"{r['name']} ({r['shape']})"
        name += "" if r["kept"] else " *"
        gain, loss = "", ""
        if r["pairs"]:
            gain = str(Ratio(r["gain"], r["low"], r["high"], r["pairs"]))
            loss = {True: "matches", False: "DIFFERS", None: "other masks"}[r["loss_matches"]]
        peak = gigabytes(r["peak_memory_bytes"])
        rows.append((name, f"{r['milliseconds']:,.1f}", gain, *count_cells(r), peak, loss))
    header = ("Rung", "ms a step", "Gain in tokens/s", "GFLOPs", "GB moved", "Kernels", "Peak")
    about = "Each gain is on the rung below, with its 95% interval. Compiling is not timed."
    return "\n".join([table((*header, "Loss"), rows), "", about, *footnotes(results)])


def draw(results: list[dict], title: str, path: Path) -> None:
    ran = [r for r in results if "skipped" not in r and r["shape"] == results[0]["shape"]]
    axes, colours = new_axes(8, 1.2 + 0.3 * len(ran)), ["C0" if r["kept"] else "0.75" for r in ran]
    bars = axes.barh([r["name"] for r in ran], [r["milliseconds"] for r in ran], color=colours)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.invert_yaxis()
    axes.set_xlabel("Milliseconds a step. Grey is not 01's default here.")
    axes.set_title(title, parse_math=False)
    save_chart(axes, path)
