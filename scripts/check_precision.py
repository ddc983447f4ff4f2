"""Show what this machine really computes in each precision, and check it against the CPU."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import Parser, add_device_options
from common.support.errors import UserError, clear_errors


def main() -> None:
    parser = Parser(__doc__)
    add_device_options(parser)
    add = parser.add_argument_group("output").add_argument
    add("--simulate", metavar="CARD", help="show the choice for a T4, A100, H100, MI300, Apple...")
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.commands.diagnosis import as_text, diagnose, simulate
    from common.measure.cards import find_card

    if args.simulate:
        result = simulate(find_card(args.simulate), args.precision)
    else:
        result = diagnose(args.device, args.precision)
    print(json.dumps(result, indent=1) if args.json else as_text(result))
    if result["ok"] is False:
        raise UserError(
            f"This device does not compute {result['precision']} as it should: see the figures "
            "above. Use another --precision or --device cpu, and report this output."
        )


if __name__ == "__main__":
    with clear_errors():
        main()
