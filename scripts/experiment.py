"""Test an idea. The training flags give the baseline, and each --try an arm with more flags."""

import json
import os
import shlex
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.flags.arguments import SEVERAL, Parser, path, positive, whole
from common.flags.options import flag
from common.flags.parser import Flags, build_parser, given_flags, options_from, under, with_config
from common.support.errors import UserError, clear_errors
from common.support.storage import write_text

SAME_IN_ALL: tuple[str, ...] = ("seed", "out", "device", "val_data", "val_tokens", "eval_tokens")
SAME_IN_ALL += ("instructions", "answer_field")
SET_THE_VALIDATION_TEXT = ("data", "max_tokens", "text_field", "encoding")  # unless --val-data does


def experiment_parser() -> Parser:
    parser = build_parser("train")
    parser.description = __doc__
    add = parser.add_argument_group("the experiment").add_argument
    add("--try", action="append", metavar='"FLAGS"', help='an arm, such as "--edit idea.py"')
    add("--seeds", type=whole(1, 1000), default=5, help="how many, counting from --seed or 1")
    text = "the rates to start with. One alone means no tuning (default: half, once and twice --lr)"
    add("--rates", type=positive, metavar="RATE", help=text, **SEVERAL)
    add("--json", type=path, metavar="FILE", help="also write the result to this file")
    return parser


def main(words: list[str] | None = None) -> dict:
    words = list(sys.argv[1:] if words is None else words)
    while "--try" in words[:-1]:  # or argparse would take "--no-compile" for a flag of ours
        place = words.index("--try")
        words[place : place + 2] = [f"--try={words[place + 1]}"]
    given = given_flags(parser := experiment_parser(), words)
    tries, rates, file = given.pop("try", []), given.pop("rates", []), given.pop("json", None)
    count, out = given.pop("seeds", parser.get_default("seeds")), given.pop("out", None)
    if not tries:
        raise UserError('Say what to compare with the baseline, as in --try "--edit idea.py".')
    if file and (file.is_dir() or not file.parent.is_dir()):
        raise UserError(f"Cannot write --json {file}. Name a file in a folder that exists.")
    base = _checked(with_config(given, parser))
    changes = {text: _change(text, base) for text in tries}
    whole_flags = {text: _checked(under(change, base)) for text, change in changes.items()}

    # torch loads only now, so that --help and a wrong flag answer at once.
    from common.commands.experiment import Arm, run_experiment

    arms = [Arm("the baseline", base, rates, against=None)]
    for text, change in changes.items():
        arms.append(Arm(text, whole_flags[text], [change["lr"]] if "lr" in change else rates))
    first = base.get("seed", 1)
    record = run_experiment(arms, range(first, first + count), out or Path("runs", "experiment"))
    if file:
        write_text(file, json.dumps(record, indent=1))
    return record


def _change(text: str, base: Flags) -> Flags:
    parser = build_parser("train")
    try:
        words = shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
        change = with_config(given_flags(parser, words), parser)
    except (ValueError, UserError) as error:
        raise UserError(f'In --try "{text}": {error}') from None
    for name in SAME_IN_ALL + (() if "val_data" in base else SET_THE_VALIDATION_TEXT):
        if change.get(name, base.get(name)) != base.get(name):
            remedy = "" if name in SAME_IN_ALL else ", or give all arms one --val-data"
            raise UserError(
                f"{flag(name)} must be the same in every arm, or their losses would not compare. "
                f'Move it out of --try "{text}"{remedy}.'
            )
    return change


def _checked(flags: Flags) -> Flags:
    if flags.get("dry_run") or flags.get("resume"):
        raise UserError("Leave out --dry-run and --resume. An experiment resumes by itself.")
    if "edit" in flags and not flags["edit"].is_file():
        raise UserError(f"--edit {flags['edit']}: no such file. Give one with an edit(model).")
    options_from(flags, build_parser("train"), "train")  # it refuses flags that conflict
    return flags


if __name__ == "__main__":
    with clear_errors():
        main()
