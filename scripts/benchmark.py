"""Measure 01 beside its peers on this machine. docs/performance.md gives the method."""

import json
import sys
import time
from argparse import Namespace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.config import PRESETS
from common.flags.arguments import Parser, add_device_options, non_negative, positive, whole
from common.support.errors import UserError, clear_errors
from common.support.storage import write_text

PARTS = ("throughput", "sampling", "quality", "precisions", "tokenising", "faults")
MORE_PARTS = ("race", "scoring", "sharding", "finetuning", "answers", "answering", "spam", "card")


def build_parser() -> Parser:
    parser = Parser(__doc__)
    add = parser.add_argument_group("general").add_argument
    add(
        "--quick",
        action="store_true",
        help="time 124m beside two peers, and write a table to send us",
    )
    add(
        "--parts",
        nargs="+",
        choices=PARTS + MORE_PARTS,
        help="what to measure (default: the first two, or with --data the first three). "
        "card is all that we need from a GPU, in under nine minutes and with no network",
    )
    add(
        "--data",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="the text (default: the built-in one), or for finetuning, answers and answering "
        "the records (default: chapter 7's), or for spam the folder of chapter 6's files",
    )
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="the file for the JSON (default: a new file under runs/)",
    )
    add = parser.add_argument_group("throughput and finetuning").add_argument
    add("--preset", nargs="+", choices=PRESETS, help="model sizes (default: small 124m)")
    add("--dropout", nargs="+", type=non_negative, help="dropout rates (default: 0 0.1)")
    add(
        "--batch-size",
        type=whole(1),
        help="sequences in a step (default: 8, but 1 from 124m up if there is no GPU)",
    )
    add(
        "--steps",
        type=whole(2),
        help="the steps in one turn (default: as many as fill 0.1 s). For finetuning, the steps "
        "in an epoch (default: 20)",
    )
    add(
        "--rounds",
        type=whole(1),
        help="rounds of two turns for each side (default: until the ratio is known to within 5%%). "
        "For finetuning these are epochs (default: 1), and for sampling, scoring and sharding "
        "whole runs (default: 6)",
    )
    add(
        "--seconds",
        type=positive,
        help="the time limit for the turns against one peer (default: 180; with --quick, 30)",
    )
    add(
        "--peers",
        nargs="+",
        metavar="WORDS",
        help="run only the peers whose names have these words (default: all)",
    )
    add("--no-onednn", action="store_true", help="keep everyone to torch's default fp32 matmuls")
    add = parser.add_argument_group("race and scoring").add_argument
    add(
        "--budgets",
        nargs="+",
        type=positive,
        default=[0.1, 1.0, 3.0],
        help="the times allowed, as multiples of what nanoGPT's CPU recipe takes here",
    )
    add(
        "--task",
        choices=("lambada", "hellaswag"),
        default="lambada",
        help="the task whose examples are in --data",
    )
    add = parser.add_argument_group("quality, answers and spam").add_argument
    add("--seeds", type=whole(1), default=3, help="the number of runs of each recipe")
    add("--book-steps", type=whole(1), default=400, help="the steps of 00 that set the target")
    add(
        "--book-lr",
        nargs="*",
        type=positive,
        default=[6e-3],
        help="other learning rates to try for 00",
    )
    add = parser.add_argument_group("tokenising and faults").add_argument
    add("--megabytes", nargs="+", type=whole(1), default=[100, 1000], help="corpus sizes")
    add(
        "--kills",
        type=whole(2),
        default=50,
        help="how often to kill a run: half on one rank, and half on two",
    )
    add_device_options(parser)
    return parser


def main() -> None:
    args = build_parser().parse_args()
    parts = args.parts or PARTS[: 1 if args.quick else 3 if args.data else 2]
    as_given = Namespace(**vars(args))
    args.preset = args.preset or (["124m"] if args.quick else ["small", "124m"])
    args.dropout = args.dropout or ([0.0] if args.quick else [0.0, 0.1])
    args.seconds = args.seconds or (30 if args.quick else None)
    # Some parts repeat whole runs, and do not go on until a ratio is known.
    repeated = Namespace(**vars(args) | {"rounds": args.rounds or (1 if args.quick else 6)})
    out = args.out or Path("runs", time.strftime("%Y%m%d-%H%M%S-benchmark.json"))
    out.parent.mkdir(parents=True, exist_ok=True)

    # torch loads only now, so that --help and a wrong flag answer at once.
    from bench import (
        card,
        curves,
        faults,
        quality,
        race,
        sampling,
        scoring,
        sharding,
        throughput,
        tokenising,
    )
    from bench.finetuning.answering import compare_answering
    from bench.finetuning.answers import judge_answers
    from bench.finetuning.spam import classify_spam
    from bench.finetuning.speed import compare_finetuning
    from common.display.report import versions
    from common.precision import choose_precision, detect_hardware, select_device

    device, _ = select_device(args.device)
    chosen = choose_precision(detect_hardware(device), args.precision)
    # A CPU is compared in fp32, which every CPU has, and also in what `auto` picks for it.
    in_fp32 = args.precision == "auto" and device.type == "cpu" and chosen.name != "fp32"
    precision = choose_precision(chosen.hardware, "fp32") if in_fp32 else chosen
    if args.no_onednn:  # torch gives a CPU's bf16 matmuls to oneDNN
        chosen = precision
    precision.apply()
    if {"throughput", "sampling", "scoring"} & set(parts):
        throughput.require_peers()
        print(precision.describe(), flush=True)
    measurements = {
        "throughput": lambda: [
            throughput.compare(preset, dropout, args, each, device)
            for each in dict.fromkeys((precision, chosen))
            for dropout in args.dropout
            for preset in args.preset
        ],
        "sampling": lambda: sampling.compare_sampling(repeated.rounds, precision, device),
        "quality": lambda: quality.time_to_quality(args),
        "precisions": lambda: curves.compare_precisions(args, out.with_suffix(".png")),
        "tokenising": lambda: tokenising.measure_tokenising(args.megabytes, args.data),
        "race": lambda: race.race(args, device),
        "scoring": lambda: scoring.compare_scoring(repeated, precision, device),
        "sharding": lambda: sharding.compare_sharding(repeated, device),
        "finetuning": lambda: compare_finetuning(args, device),
        "answers": lambda: judge_answers(args),
        "answering": lambda: compare_answering(args, precision, device),
        "spam": lambda: classify_spam(args),
        "card": lambda: card.measure_card(as_given, chosen, device, out),
        "faults": lambda: faults.fault_runs(args.kills),
    }
    results: dict = {"versions": versions(), "hardware": vars(precision.hardware)}
    for part in parts:
        results[part] = measurements[part]()
        write_text(out, json.dumps(results, indent=1))
    print(f"\nWritten: {out}")
    if args.quick and "throughput" in results:
        about = ", ".join(f"{name} {version}" for name, version in versions().items())
        tables = "\n".join(result["report"] for result in results["throughput"])
        write_text(out.with_suffix(".md"), f"{precision.hardware.name}; {about}\n{tables}\n")
        print(f"Written: {out.with_suffix('.md')}, the table to send us")
    if failed := [name for name, r in results.get("card", {}).items() if r["outcome"] != "done"]:
        raise UserError(f"These parts did not finish: {', '.join(failed)}. Send the files anyway.")
    if not all(run["same_weights"] and run["same_metrics"] for run in results.get("faults", ())):
        raise UserError("A resumed run ended differently from the unbroken one. Please report it.")


if __name__ == "__main__":
    with clear_errors():
        main()
