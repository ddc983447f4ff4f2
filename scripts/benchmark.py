"""Measure 01 beside its peers on this machine. docs/performance.md gives the method."""

import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.config import PRESETS
from common.run.arguments import Parser, add_device_options, non_negative, positive, whole
from common.support.errors import UserError, clear_errors
from common.support.storage import write_text

PARTS = ("throughput", "sampling", "quality", "precisions", "tokenising", "faults")


def build_parser() -> Parser:
    parser = Parser(__doc__)
    add = parser.add_argument_group("general").add_argument
    add("--parts", nargs="+", choices=PARTS, help="(default: the first two; with --data, three)")
    add("--data", nargs="+", action="extend", metavar="PATH", help="(default: built-in corpus)")
    add("--out", type=Path, metavar="FILE", help="for the JSON (default: a new file under runs/)")
    add = parser.add_argument_group("throughput").add_argument
    add("--preset", nargs="+", choices=PRESETS, default=["small", "124m"], help="model sizes")
    add("--dropout", nargs="+", type=non_negative, default=[0.0, 0.1], help="dropout rates")
    add("--batch-size", type=whole(1), help="(default: 8; off a GPU, 1 from 124m up)")
    add("--steps", type=whole(2), help="in each run (default: 100 on a GPU, else 3 or 4)")
    add("--rounds", type=whole(1), default=3, help="runs of each contestant, taken in turns")
    add("--peers", nargs="+", metavar="WORDS", help="only those so named (default: all)")
    add = parser.add_argument_group("quality").add_argument
    add("--seeds", type=whole(1), default=3, help="runs of each recipe")
    add("--book-steps", type=whole(1), default=400, help="the steps of 00 that set the target")
    add("--book-lr", nargs="*", type=positive, default=[6e-3], help="tuned rates for 00")
    add = parser.add_argument_group("tokenising and faults").add_argument
    add("--megabytes", nargs="+", type=whole(1), default=[100, 1000], help="corpus sizes")
    add("--kills", type=whole(2), default=50, help="half on one rank, half on two")
    add_device_options(parser)
    return parser


def main() -> None:
    args = build_parser().parse_args()
    parts = args.parts or PARTS[: 3 if args.data else 2]
    out = args.out or Path("runs", time.strftime("%Y%m%d-%H%M%S-benchmark.json"))
    out.parent.mkdir(parents=True, exist_ok=True)

    # torch loads only now, so that --help and a wrong flag answer at once.
    from bench import curves, faults, quality, sampling, throughput, tokenising
    from common.precision import choose_precision, detect_hardware, select_device
    from common.run.report import versions

    device, _ = select_device(args.device)
    # On a CPU the peers are compared in fp32, which every CPU has.
    request = "fp32" if args.precision == "auto" and device.type == "cpu" else args.precision
    precision = choose_precision(detect_hardware(device), request)
    precision.apply()
    if {"throughput", "sampling"} & set(parts):
        throughput.require_peers()
        print(precision.describe(), flush=True)
    measurements = {
        "throughput": lambda: [
            throughput.compare(preset, dropout, args, precision, device)
            for dropout in args.dropout
            for preset in args.preset
        ],
        "sampling": lambda: sampling.compare_sampling(args.rounds, precision, device),
        "quality": lambda: quality.time_to_quality(args),
        "precisions": lambda: curves.compare_precisions(args, out.with_suffix(".png")),
        "tokenising": lambda: tokenising.measure_tokenising(args.megabytes, args.data),
        "faults": lambda: faults.fault_runs(args.kills),
    }
    results: dict = {"versions": versions(), "hardware": vars(precision.hardware)}
    for part in parts:
        results[part] = measurements[part]()
        write_text(out, json.dumps(results, indent=1))
    print(f"\nWritten: {out}")
    if not all(run["same_weights"] and run["same_metrics"] for run in results.get("faults", ())):
        raise UserError("A resumed run ended differently from the unbroken one. Please report it.")


if __name__ == "__main__":
    with clear_errors():
        main()
