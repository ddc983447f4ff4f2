"""Up to 0.2, the flags were a Namespace, which a script was free to change."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields

from ..config import Speedups
from ..flags import parser
from ..flags.options import SPEED, Options, flag
from ..flags.parser import DESCRIPTIONS, build_parser
from ..planning.resume import recorded_flags

SPEEDUP_HELP = {f.name: parser.help_texts()[f.name] for f in fields(Speedups)}


def parse_options(script: str, argv: Sequence[str] | None = None) -> Namespace:
    options = parser.parse_options(script, argv)
    recorded = recorded_flags(options.out) if options.resume and options.out else {}
    precision = options.precision or recorded.get("precision", "auto")
    return Namespace(**vars(options) | {"precision": precision, "keywords": False})


def as_options(args: Namespace | Options) -> Options:
    known = {f.name for f in fields(Options)}
    given = {name: value for name, value in vars(args).items() if name in known}
    given["from_python"] = given.get("from_python") or getattr(args, "keywords", False)
    return Options(**given)
