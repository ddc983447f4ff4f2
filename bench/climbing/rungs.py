"""The ladder's rungs, from the book's recipe to 01. A rung is only a set of flags for 01."""

from argparse import Namespace
from dataclasses import dataclass, field, fields
from pathlib import Path

from common.config import Speedups
from common.flags.options import flag
from common.planning.speedups import COMPILE_FROM_FLOPS, default_speedups, why_not
from common.precision import Hardware, PrecisionError, choose_precision
from common.support.errors import UserError

from ..launch import Timings

Flags = dict[str, object]


@dataclass(frozen=True)
class Shape:
    """The size of the step at which a rung is measured."""

    preset: str
    tokenizer: str
    context_length: int
    batch_size: int
    dropout: float = 0.0

    def __str__(self) -> str:
        tokens = Path(self.tokenizer).name  # it may be a folder
        text = f"{self.preset}, {tokens}, {self.batch_size} x {self.context_length}"
        return text + (f", dropout {self.dropout}" if self.dropout else "")


# A speed-up shows only where the work that it saves is a good part of the step. With GPT-2's
# vocabulary a small model does little but compute logits, so most of these take bytes for tokens.
LONG_CONTEXT = Shape("tiny", "bytes", 1024, 1)  # attention's scores
WIDE_LAYERS = Shape("small", "bytes", 64, 8)  # matmuls
SMALL_BATCH = Shape("small", "bytes", 32, 1)  # what a step costs however few its tokens
MANY_TOKENS = Shape("tiny", "bytes", 64, 32)  # the passes over the activations
LARGE_VOCABULARY = Shape("tiny", "gpt2", 128, 4)  # the logits
WITH_DROPOUT = Shape("tiny", "bytes", 256, 4, dropout=0.1)
DEFAULT_RUN = Shape("tiny", "gpt2", 128, 8)  # for the total: what 00 trains on a CPU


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
    shape: Shape = MANY_TOKENS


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
    start |= {"tuned_kernels": True, "precision": "fp32", "batch_size": args.batch}
    rungs = [Rung("the book's recipe", {}, flags=start)]

    def climb(name: str, shape: Shape, kept: bool = True, **change: object) -> None:
        skipped = any(word.lower() in name.lower() for word in args.skip)
        blocked = "left out by --skip" if skipped else ""
        rungs.append(Rung(name, change, kept, blocked=blocked, shape=shape))

    best = choose_precision(hardware, args.precision)
    in_fp32 = default_speedups(choose_precision(hardware, "fp32"))
    long_run = default_speedups(best, COMPILE_FROM_FLOPS)
    half = best.name if best.name in ("bf16", "fp16") else "bf16"
    climb("causal mask on the fly", LONG_CONTEXT, mask_on_the_fly=True)
    climb("TF32", WIDE_LAYERS, kept=best.tf32, precision="tf32")
    climb("fused AdamW", SMALL_BATCH, fused_optimizer=True)
    climb("pinned memory", MANY_TOKENS, pin_memory=True)
    climb("reuse freed memory", LARGE_VOCABULARY, reuse_memory=True)
    climb("oneDNN matmuls", WIDE_LAYERS, kept=in_fp32.onednn, onednn=True)
    climb(half, WIDE_LAYERS, kept=best.name == half, precision=half)
    climb("native layers", MANY_TOKENS, native_layers=True)
    climb("fused attention", LONG_CONTEXT, kept=long_run.fused_attention, fused_attention=True)
    climb("compile", MANY_TOKENS, kept=long_run.compile, compile=True)
    climb("vocabulary padding", LARGE_VOCABULARY, pad_vocab=True)
    climb("chunked loss", LARGE_VOCABULARY, chunked_loss=True)
    climb("recompute GELU", MANY_TOKENS, kept=long_run.recompute_gelu, recompute_gelu=True)
    climb("fast dropout", WITH_DROPOUT, fast_dropout=True)
    climb("CUDA graphs", SMALL_BATCH, cuda_graphs=True)
    climb("larger batch", SMALL_BATCH, batch_size=2 * args.batch)
    climb("fp8" if hardware.fp8 else "fp8, emulated", WIDE_LAYERS, kept=False, precision="fp8")
    for ranks in args.ranks:
        climb(f"DDP, {ranks} ranks", MANY_TOKENS, kept=False, batch_size=2 * args.batch * ranks)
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
