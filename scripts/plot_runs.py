"""Draw the loss curves of several run folders in one chart, and tabulate their results."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.display.compare import results_table
from common.display.plot import AXIS_LABELS, plot_runs
from common.flags.arguments import Parser
from common.support.errors import UserError, clear_errors


def main() -> None:
    parser = Parser(__doc__)
    parser.usage = "%(prog)s RUN [RUN ...] [options]"
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders")
    add = parser.add_argument_group("chart").add_argument
    add("--x", choices=AXIS_LABELS, default="tokens", help="the horizontal axis")
    units = "the loss for each token, or bits a byte, which also compares across tokenizers"
    add("--y", choices=("loss", "bits"), default="loss", help=units)
    add("--out", type=Path, default="runs.png", help="a .png, .svg or .pdf file")
    add("--overwrite", action="store_true", help="replace that file")
    args = parser.parse_args()
    if args.out.exists() and not args.overwrite:
        raise UserError(f"{args.out} already exists. Choose another --out, or add --overwrite.")
    plot_runs(args.runs, args.out, args.x, args.y)
    print(results_table(args.runs, in_bits=args.y == "bits"))
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    with clear_errors():
        main()
