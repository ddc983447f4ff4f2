"""Climb from the book's recipe to 01, and measure each optimisation on this machine."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.config import PRESETS
from common.flags.arguments import Parser, add_device_options, positive, whole
from common.support.errors import UserError, clear_errors

ONLY_TIMED = ("tokenizer", "steps", "rounds", "seconds", "ranks")
NOT_FOR_LEARNING = ("preset", "batch_size", "json", "simulate", *ONLY_TIMED)
ONLY_LEARNING = ("minutes", "data", "seeds", "rates")


def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument_group("ladder").add_argument
    add("--only", metavar="WORD", help="measure just the rung so named, and the one below it")
    add("--skip", nargs="+", default=(), metavar="WORD", help="leave out the rungs so named")
    add("--out", type=Path, metavar="DIR", help="where results go (default: a folder in runs/)")
    add = parser.add_argument_group("the speed of a step, at one shape").add_argument
    add("--preset", choices=PRESETS, help="default: the chapter's shape; on a GPU, 124m if it fits")
    add("--batch-size", type=whole(1), help="default: 1; with a preset, 8 for tiny and else 4")
    add("--tokenizer", help="gpt2, bytes or a folder (default: gpt2)")
    add("--steps", type=whole(2), help="the steps in one turn (default: as many as fill 0.1 s)")
    add("--rounds", type=whole(1), help="of two turns a side (default: until within 5%%)")
    add("--seconds", type=positive, help="the time limit for one rung's turns (default: 180)")
    add("--json", action="store_true", help="print the results as JSON")
    add("--simulate", metavar="CARD", help="give upper bounds for a GPU, such as A100")
    add("--ranks", type=whole(2), nargs="+", default=(), metavar="N", help="also measure DDP")
    add = parser.add_argument_group("what is learnt in equal time").add_argument
    add("--learning", action="store_true", help="climb to the modern recipe, in equal time")
    add("--minutes", type=positive, default=0.3, help="how long each of those rungs trains")
    add("--seeds", type=whole(1, 1000), default=3, help="the seeds of each rung, at each rate")
    add("--rates", type=positive, nargs="+", metavar="RATE", help="as in experiment.py")
    add("--data", nargs="+", action="extend", metavar="PATH", help="default: the built-in text")
    add_device_options(parser, ("auto", "fp32", "bf16", "fp16"))
    args = parser.parse_args()
    unused = dict.fromkeys(ONLY_LEARNING, "without --learning")
    if args.learning:
        unused = dict.fromkeys(NOT_FOR_LEARNING, "with --learning")
    elif args.simulate is not None:
        unused |= dict.fromkeys((*ONLY_TIMED, "out"), "with --simulate")
    for name, when in unused.items():
        if getattr(args, name) != parser.get_default(name):
            raise UserError(f"--{name.replace('_', '-')} does nothing {when}. Leave it out.")
    args.out = args.out or Path("runs", time.strftime("%Y%m%d-%H%M%S-ladder"))

    # torch loads only now, so that --help and a wrong flag answer at once.
    from bench.climbing.simulate import simulate_ladder
    from bench.ladder import climb_ladder
    from bench.learning import climb_learning
    from common.precision import detect_hardware, select_device

    if args.simulate is not None:
        simulate_ladder(args)
        return
    device, _ = select_device(args.device)
    if args.learning:
        climb_learning(detect_hardware(device), args)
    else:
        climb_ladder(detect_hardware(device), device, args)


if __name__ == "__main__":
    with clear_errors():
        main()
