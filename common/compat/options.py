"""Up to 0.2, the flags were a Namespace. A script was free to change them, and its plan too."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields, replace

from ..config import RunConfig, Speedups
from ..distributed import World
from ..flags import parser
from ..flags.options import SPEED, Options, flag
from ..flags.parser import DESCRIPTIONS, build_parser
from ..planning import plan, values
from ..planning.resume import recorded_flags
from ..precision import Precision

SPEEDUP_HELP = {f.name: parser.help_texts()[f.name] for f in fields(Speedups)}


def parse_options(script: str, argv: Sequence[str] | None = None) -> Namespace:
    options = parser.parse_options(script, argv)
    recorded = recorded_flags(options.out) if options.resume and options.out else {}
    precision = options.precision or recorded.get("precision", "auto")
    return Namespace(**vars(options) | {"precision": precision})


def as_options(args: Namespace | Options) -> Options:
    known = {f.name for f in fields(Options)}
    return Options(**{name: value for name, value in vars(args).items() if name in known})


class Plan(values.Plan):
    args: Namespace
    cfg: RunConfig
    options: Options
    notes: tuple
    __setattr__ = object.__setattr__  # not frozen
    compile_reason = property(lambda self: dict(self.notes)["Compile"])


def plan_run(args: Namespace, precision: Precision, world: World) -> Plan:
    # Those scripts have no line for CUDA graphs, so the report must not say that they are on.
    old = Plan(**vars(plan.plan_run(replace(as_options(args), cuda_graphs=None), precision, world)))
    old.cfg = replace(old.cfg, speedups=replace(old.cfg.speedups, cuda_graphs=False))
    old.args = args
    return old
