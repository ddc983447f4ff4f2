"""Climb from the book's recipe to 01, and measure each optimisation on this machine."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.config import PRESETS
from common.flags.arguments import Parser, add_device_options, positive, whole
from common.support.errors import UserError, clear_errors

FIRST_FLIGHT = ("preset", "batch_size", "tokenizer", "steps", "rounds", "ranks")
SECOND_FLIGHT = ("minutes", "data")


def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument_group("ladder").add_argument
    add("--only", metavar="WORD", help="measure just the rung so named, and the one below it")
    add("--skip", nargs="+", default=(), metavar="WORD", help="leave out the rungs so named")
    add("--out", type=Path, metavar="DIR", help="for JSON and chart (default: new, under runs/)")
    add = parser.add_argument_group("the first flight").add_argument
    add("--preset", choices=PRESETS, help="model size (default: tiny; on a GPU, 124m if it fits)")
    add("--batch-size", type=whole(1), help="before its own rung (default: 8 for tiny, else 4)")
    add("--tokenizer", default="gpt2", help="gpt2, bytes or a folder")
    add("--steps", type=whole(2), help="in each run (default: 30 on a GPU, else 6)")
    add("--rounds", type=whole(1), default=3, help="runs of each rung, taken in turns")
    add("--ranks", type=whole(2), nargs="+", default=(), metavar="N", help="add DDP rows")
    add = parser.add_argument_group("the second flight").add_argument
    add("--learning", action="store_true", help="climb to the modern recipe, in equal time")
    add("--minutes", type=positive, default=0.3, help="of training on each of those rungs")
    add("--data", nargs="+", action="extend", metavar="PATH", help="(default: built-in corpus)")
    add_device_options(parser, ("auto", "fp32", "bf16", "fp16"))
    args = parser.parse_args()
    for name in FIRST_FLIGHT if args.learning else SECOND_FLIGHT:
        if getattr(args, name) != parser.get_default(name):
            flag, word = name.replace("_", "-"), "with" if args.learning else "without"
            raise UserError(f"--{flag} does nothing {word} --learning. Leave it out.")
    args.out = args.out or Path("runs", time.strftime("%Y%m%d-%H%M%S-ladder"))

    # torch loads only now, so that --help and a wrong flag answer at once.
    from bench.ladder import climb_ladder
    from bench.learning import climb_learning
    from common.precision import detect_hardware, select_device

    device, _ = select_device(args.device)
    if args.learning:
        climb_learning(detect_hardware(device), args)
    else:
        climb_ladder(detect_hardware(device), device, args)


if __name__ == "__main__":
    with clear_errors():
        main()
