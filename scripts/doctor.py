"""Run a training script for a few dozen steps, and say what is wrong with it and what to change."""

import argparse
import sys
from pathlib import Path

# The reader's script may have a `common` of its own, so ours is loaded under its installed name.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from gptspeed.common.flags.arguments import Parser, path, positive
from gptspeed.common.support.errors import UserError, clear_errors

del sys.path[0]


def main() -> None:
    parser = Parser(__doc__)
    parser.usage = "%(prog)s [--json FILE] [--seconds N] SCRIPT [ITS ARGUMENTS]"
    add = parser.add_argument
    add("--json", type=path, metavar="FILE", help="also write the report to this file")
    add("--seconds", type=positive, default=90, metavar="N", help="how long the script may run")
    add("script", nargs=argparse.PARSER, metavar="SCRIPT", help="a file, and its own arguments")
    args = parser.parse_args()
    script, words = path(args.script[0]), args.script[1:]
    if not script.is_file():
        raise UserError(f"There is no script at {script}. Name the Python file that trains.")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise UserError(f"--json cannot write {args.json}. Name a file in a folder that exists.")

    # torch loads only now, so that --help and a wrong flag answer at once.
    from gptspeed.common.doctor.front import run_script

    run_script(script, words, args.seconds, args.json)


if __name__ == "__main__":
    with clear_errors():
        main()
