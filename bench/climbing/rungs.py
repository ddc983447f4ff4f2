"""The ladder's rungs, from the book's recipe to 01. A rung is only a set of flags for 01."""

from argparse import Namespace
from dataclasses import dataclass, field, fields

from common.config import Speedups
from common.flags.options import flag
from common.measure.counts import COMPILED_NOTE
from common.planning.speedups import COMPILE_FROM_FLOPS, default_speedups, why_not
from common.precision import Hardware, PrecisionError, choose_precision
from common.support.errors import UserError

from ..launch import Timings

Flags = dict[str, object]

# A GPU climbs in the book's order. A CPU waits mostly for memory, so it takes these rungs first.
FIRST_ON_A_CPU = ["reuse freed memory", "chunked loss", "tuned kernels", "fused attention"]
FIRST_ON_A_CPU += ["fused AdamW", "native layers", "oneDNN matmuls"]


@dataclass
class Rung:
    name: str
    change: Flags
    kept: bool = True  # if false, the next rung steps over it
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
    best = choose_precision(hardware, args.precision)
    in_fp32 = default_speedups(choose_precision(hardware, "fp32"))
    long_run = default_speedups(best, COMPILE_FROM_FLOPS)
    half = best.name if best.name in ("bf16", "fp16") else "bf16"
    rungs = [
        Rung("causal mask on the fly", {"mask_on_the_fly": True}),
        Rung("TF32", {"precision": "tf32"}, kept=best.tf32),
        Rung("fused AdamW", {"fused_optimizer": True}),
        Rung("pinned memory", {"pin_memory": True}),
        Rung("reuse freed memory", {"reuse_memory": True}),
        Rung("oneDNN matmuls", {"onednn": True}, kept=in_fp32.onednn),
        Rung(half, {"precision": half}, kept=best.name == half),
        Rung("native layers", {"native_layers": True}),
        Rung("fused attention", {"fused_attention": True}, kept=long_run.fused_attention),
        Rung("compile", {"compile": True}, kept=long_run.compile),
        Rung("vocabulary padding", {"pad_vocab": True}),
        Rung("chunked loss", {"chunked_loss": True}),
        Rung("tuned kernels", {"tuned_kernels": True}),
        Rung("recompute GELU", {"recompute_gelu": True}, kept=long_run.recompute_gelu),
        Rung("CUDA graphs", {"cuda_graphs": True}),
        Rung("fp8" if hardware.fp8 else "fp8, emulated", {"precision": "fp8"}, kept=False),
        Rung("fast dropout", {"fast_dropout": True, "dropout": 0.1}, kept=False),
        Rung("larger batch", {"batch_size": 2 * args.batch}, kept=False),
    ]
    for ranks in args.ranks:
        change: Flags = {"batch_size": args.batch * ranks, "cuda_graphs": False}
        rungs.append(Rung(f"DDP, {ranks} ranks", change, kept=False, ranks=ranks))
    if not hardware.is_gpu:
        rungs.sort(key=lambda rung: [*FIRST_ON_A_CPU, rung.name].index(rung.name))
    for rung in rungs:
        if any(word.lower() in rung.name.lower() for word in args.skip):
            rung.blocked = "left out by --skip"
    start: Flags = {f.name: False for f in fields(Speedups)}
    start |= {"precision": "fp32", "dropout": 0, "batch_size": args.batch}
    rungs.insert(0, Rung("the book's recipe", {}, flags=start))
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


def only_rung(word: str, rungs: list[Rung]) -> Rung:
    rung = rungs[find_rung(word, [rung.name for rung in rungs])]
    if rung.blocked:
        raise UserError(f"{rung.name} cannot be measured on this device: {rung.blocked}.")
    return rung


def footnotes(results: list[dict]) -> list[str]:
    """For a table of rungs, timed or counted."""
    stepped_over = "* Not 01's default here, or another shape. The next rung goes without it."
    notes = [stepped_over] if not all(r.get("kept", True) for r in results) else []
    notes += [COMPILED_NOTE] if not all(r.get("counts_are_exact", True) for r in results) else []
    return notes + [f"Left out: {r['name']} ({r['skipped']})" for r in results if "skipped" in r]
