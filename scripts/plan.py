"""Will it fit, and how long will it take? Give the training flags; nothing is trained or saved."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import positive, whole
from common.flags.parser import build_parser, given_flags, options_from
from common.support.errors import UserError, clear_errors


def main() -> None:
    parser = build_parser("ddp")
    parser.description = __doc__
    add = parser.add_argument_group("the machine to plan for").add_argument
    add("--simulate", metavar="CARD", help="T4, RTX 3060, RTX 4090, A100, H100, MI300, Apple...")
    add("--memory-gb", type=positive, help="the memory of each card (default: its usual size)")
    add("--ranks", type=whole(1, 4096), default=1, help="the number of devices that 02 would use")
    add("--fsdp", action="store_true", help="plan for 03, which shards the model over the ranks")
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    script = "fsdp" if args.fsdp else "ddp" if args.ranks > 1 else "train"
    options = options_from(given_flags(parser, None), parser, script)
    if options.resume:
        raise UserError("A plan is for a new run. For an old one's, give --config RUN/config.toml.")

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.commands.forecast import forecast

    result, text = forecast(options, args.simulate, args.memory_gb, args.ranks)
    print(json.dumps(result, indent=1) if args.json else text)


if __name__ == "__main__":
    with clear_errors():
        main()
