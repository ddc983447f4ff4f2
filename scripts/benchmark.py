"""Measure 01 beside its peers on this machine. docs/performance.md gives the method."""

import json
import sys
import time
from argparse import Namespace
from functools import partial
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
    add("--quick", action="store_true", help="time 124m beside two peers, for a table to send us")
    text = "what to measure (default: the first two, or with --data the first three). "
    text += "card is all that we need from a GPU, in under nine minutes and with no network"
    add("--parts", nargs="+", choices=PARTS + MORE_PARTS, help=text)
    text = "the text (default: the built-in one), or for finetuning, answers and answering "
    text += "the records (default: chapter 7's), or for spam the folder of chapter 6's files"
    add("--data", nargs="+", action="extend", metavar="PATH", help=text)
    add("--out", type=Path, metavar="FILE", help="for the JSON (default: a new file under runs/)")
    text = "rounds of two turns for each side (default: until the ratio is known to within 5%%). "
    text += "For finetuning these are epochs (default: 1), and for sharding whole runs (default: 6)"
    add("--rounds", type=whole(1), help=text)
    add = parser.add_argument_group("throughput and finetuning").add_argument
    add("--preset", nargs="+", choices=PRESETS, help="model sizes (default: small 124m)")
    add("--dropout", nargs="+", type=non_negative, help="dropout rates (default: 0 0.1)")
    add("--batch-size", type=whole(1), help="sequences (default: 8, but on a CPU 1 from 124m up)")
    add("--steps", type=whole(2), help="in a turn (default: 0.1 s of them) or an epoch (20)")
    add("--seconds", type=positive, help="the most for each peer (default: 180; --quick: 30)")
    add("--peers", nargs="+", metavar="WORDS", help="only the peers whose names have these words")
    add("--no-onednn", action="store_true", help="keep everyone to torch's default fp32 matmuls")
    add = parser.add_argument_group("race and scoring").add_argument
    budgets = "the times allowed, as multiples of what nanoGPT's CPU recipe takes here"
    add("--budgets", nargs="+", type=positive, default=[0.1, 1.0, 3.0], help=budgets)
    add("--task", choices=("lambada", "hellaswag"), default="lambada", help="the task in --data")
    add = parser.add_argument_group("quality, answers and spam").add_argument
    add("--seeds", type=whole(1), default=3, help="the number of runs of each recipe")
    add("--book-steps", type=whole(1), default=400, help="the steps of 00 that set the target")
    add("--book-lr", nargs="*", type=positive, default=[6e-3], help="other rates to try for 00")
    add = parser.add_argument_group("tokenising and faults").add_argument
    add("--megabytes", nargs="+", type=whole(1), default=[100, 1000], help="corpus sizes")
    add("--kills", type=whole(2), default=50, help="half of them on one rank, and half on two")
    add_device_options(parser)
    return parser


def main() -> None:
    args = build_parser().parse_args()
    parts = args.parts or PARTS[: 1 if args.quick else 3 if args.data else 2]
    presets = args.preset or (["124m"] if args.quick else ["small", "124m"])
    dropouts = args.dropout or ([0.0] if args.quick else [0.0, 0.1])
    # In some parts a turn is a whole job, so --quick takes one round of those.
    jobs = Namespace(**vars(args) | {"rounds": args.rounds or (1 if args.quick else None)})
    out = args.out or Path("runs", time.strftime("%Y%m%d-%H%M%S-benchmark.json"))
    out.parent.mkdir(parents=True, exist_ok=True)

    # torch loads only now, so that --help and a wrong flag answer at once.
    from bench import card, curves, faults, quality, race, sampling, scoring, sharding, throughput
    from bench.finetuning import answers, speed
    from bench.tokenising import measure_tokenising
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
    if {"throughput", "sampling", "scoring", "answering"} & set(parts):
        throughput.require_peers()
        print(precision.describe(), flush=True)
    measurements = {
        "throughput": lambda: [
            throughput.compare(preset, dropout, args, each, device)
            for each in dict.fromkeys((precision, chosen))
            for dropout in dropouts
            for preset in presets
        ],
        "sampling": lambda: sampling.compare_sampling(jobs.rounds, precision, device),
        "quality": lambda: quality.time_to_quality(args),
        "precisions": lambda: curves.compare_precisions(args, out.with_suffix(".png")),
        "tokenising": lambda: measure_tokenising(args.megabytes, args.data),
        "race": lambda: race.race(args, device),
        "scoring": lambda: scoring.compare_scoring(jobs, precision, device),
        "sharding": lambda: sharding.compare_sharding(jobs, device),
        "finetuning": lambda: speed.compare_finetuning(args, chosen, device),
        "answers": lambda: answers.judge_answers(args),
        "answering": lambda: sampling.compare_answering(jobs, precision, device),
        "spam": lambda: answers.classify_spam(args),
        "card": lambda: card.measure_card(args, chosen, device, partial(save, "card")),
        "faults": lambda: faults.fault_runs(args.kills),
    }
    results: dict = {"versions": versions(), "hardware": vars(precision.hardware)}

    def save(part: str, result: object) -> None:
        results[part] = result
        write_text(out, json.dumps(results, indent=1))
        quick = results.get("throughput", []) if args.quick else []
        if reports := [each["report"] for each in (*quick, *results.get("card", {}).values())]:
            about = ", ".join(f"{name} {version}" for name, version in versions().items())
            text = "\n".join([f"# {chosen.hardware.name}; {about}", *reports, ""])
            write_text(out.with_suffix(".md"), text)
            print(f"\nWritten: {out.with_suffix('.md')}, the tables to send us")

    for part in parts:
        save(part, measurements[part]())
    print(f"\nWritten: {out}")
    if failed := [name for name, r in results.get("card", {}).items() if r["outcome"] != "done"]:
        raise UserError(f"These parts did not finish: {', '.join(failed)}. Send the files anyway.")
    if not all(run["same_weights"] and run["same_metrics"] for run in results.get("faults", ())):
        raise UserError("A resumed run ended differently from the unbroken one. Please report it.")


if __name__ == "__main__":
    with clear_errors():
        main()
