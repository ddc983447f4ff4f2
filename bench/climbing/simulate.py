"""The ladder for a GPU that is not here: each rung's counts, and the speed that it cannot pass."""

import json
from argparse import Namespace
from dataclasses import fields, replace

from common.config import PRESETS, ModelConfig, Speedups
from common.measure.cards import card_limits, find_card
from common.measure.counts import Kernel, count_cells, left_by_a_perfect_compiler, totals
from common.measure.flops import known_peak
from common.precision import Hardware, Precision, choose_precision

from ..launch import table
from .described_step import described_kernels
from .rungs import Rung, build_rungs, footnotes, only_rung

BOOK_BATCH, BOOK_LARGER_BATCH, BOOK_DROPOUT = 8, 32, 0.1
BOOK_ON_AN_A100 = {  # tokens a second, from rasbt/LLMs-from-scratch, ch05/10_llm-training-speed
    "the book's recipe": 12_525,
    "causal mask on the fly": 12_526,
    "TF32": 27_648,
    "fused AdamW": 28_399,
    "pinned memory": 28_402,
    "bf16": 45_486,
    "native layers": 55_256,
    "fused attention": 91_901,
    "compile": 112_046,
    "vocabulary padding": 127_345,
    "larger batch": 142_156,
}
ABOUT_THE_BOUNDS = """\
Nothing ran on this card. Each kernel is charged the longer of its FLOPs at the card's
published peak and its bytes at the card's bandwidth, so a real run is slower. The ratio
is that of the bound to the bound of the rung below. It cannot see the cost of starting
a kernel, of the copy to the card, or of an odd vocabulary's part-filled tiles.
Whether a step fits in the card's memory is for plan.py to say."""
ABOUT_THE_BOOK = """
The book casts its whole model to bf16, which moves fewer bytes than 01's autocast.
So compare its figures with the column for all bf16."""


def least_seconds(kernels: list[Kernel], precision: Precision) -> float:
    limits = card_limits(precision.hardware)
    wide = 1e12 * ((precision.tf32 and limits.tf32_teraflops) or limits.fp32_teraflops)
    narrow, bandwidth = known_peak(precision) or wide, 1e9 * limits.gigabytes_per_second
    return sum(
        max(k.flops / (narrow if k.dtype.itemsize == 2 else wide), k.bytes_moved / bandwidth)
        for k in kernels
    )


def bound(rung: Rung, cfg: ModelConfig, hardware: Hardware, cast_model: bool = False) -> dict:
    """The counts of the rung's step, and the tokens a second that it cannot pass."""
    precision = choose_precision(hardware, str(rung.flags["precision"]))
    batch, compiled = int(str(rung.flags["batch_size"])), bool(rung.flags["compile"])
    on = Speedups(**{f.name: bool(rung.flags[f.name]) for f in fields(Speedups)})
    on = replace(on, compile=False, cuda_graphs=False, pin_memory=False)
    kernels = described_kernels(cfg, on, precision, batch, cast_model)
    seconds = least_seconds(left_by_a_perfect_compiler(kernels) if compiled else kernels, precision)
    speed = batch * cfg.context_length / seconds
    return totals(kernels, compiled) | {"tokens_per_second_bound": speed}


def simulate_ladder(args: Namespace) -> None:
    hardware = find_card(args.simulate)
    card_limits(hardware)  # This refuses a card whose figures we lack.
    preset, args.batch = args.preset or "124m", args.batch_size or BOOK_BATCH
    size = PRESETS[preset]
    shape = size.context_length, size.emb_dim, size.n_heads, size.n_layers
    cfg = ModelConfig(50257, *shape, drop_rate=BOOK_DROPOUT)
    as_in_the_book = hardware == find_card("A100") and (preset, args.batch) == ("124m", BOOK_BATCH)
    as_in_the_book &= args.precision in ("auto", "bf16") and not args.skip

    rungs = build_rungs(hardware, args)
    for rung in rungs:
        if rung.flags["batch_size"] != args.batch:
            rung.flags["batch_size"] = args.batch * BOOK_LARGER_BATCH // BOOK_BATCH
        if not rung.blocked and (rung.flags["recompute_gelu"] or rung.flags["precision"] == "fp8"):
            rung.blocked = "it is not 01's default on a GPU, and only a real run can count it"
    if args.only:
        chosen = only_rung(args.only, rungs)
        rungs = [chosen.below or chosen, chosen]

    results: dict[str, dict] = {}
    for rung in (rung for rung in rungs if not rung.blocked):
        about = {"name": rung.name, "kept": rung.kept, "batch_size": rung.flags["batch_size"]}
        results[rung.name] = result = about | bound(rung, cfg, hardware)
        below = results.get((rung.below or rung).name, result)
        gain = result["tokens_per_second_bound"] / below["tokens_per_second_bound"]
        result |= {"gain": gain, "low": gain, "high": gain}  # No noise touches a count.
        if as_in_the_book and rung.name in BOOK_ON_AN_A100:
            result["book_tokens_per_second"] = BOOK_ON_AN_A100[rung.name]
            if rung.flags["precision"] == "bf16":
                cast = bound(rung, cfg, hardware, cast_model=True)
                result["cast_model_bound"] = cast["tokens_per_second_bound"]

    title = f"Upper bounds for {hardware.name}: {preset}, context {cfg.context_length:,}"
    record: dict = {"title": title, "hardware": vars(hardware), "rungs": [*results.values()]}
    record["skipped"] = [{"name": r.name, "skipped": r.blocked} for r in rungs if r.blocked]
    print(json.dumps(record, indent=1) if args.json else _describe(record, as_in_the_book))


def _describe(record: dict, with_the_book: bool) -> str:
    header = ["Rung", "Batch", "GFLOPs", "GB moved", "Kernels", "Tokens/s, at most", "Ratio"]
    book = {"cast_model_bound": "At most, all bf16", "book_tokens_per_second": "The book measured"}
    book, rows = book if with_the_book else {}, []
    for r in record["rungs"]:
        name = r["name"] + ("" if r["kept"] else " *")
        speeds = [f"{r['tokens_per_second_bound']:,.0f}", f"{r['gain']:.2f}x"]
        speeds += [f"{r[key]:,.0f}" if key in r else "" for key in book]
        rows.append((name, r["batch_size"], *count_cells(r), *speeds))
    about = ABOUT_THE_BOUNDS + (ABOUT_THE_BOOK if with_the_book else "")
    lines = [record["title"], "", table([*header, *book.values()], rows), "", about]
    return "\n".join(lines + footnotes(record["rungs"] + record["skipped"]))
