"""In 0.2, plan_run took a Namespace, and a script could assign to its plan's `cfg`."""

from argparse import Namespace
from dataclasses import fields, replace

from ..config import RunConfig
from ..distributed import World
from ..flags.options import Options
from ..formats.checkpoint import Checkpoint
from ..planning import plan, values
from ..precision import Precision
from .options import as_options


class Plan(values.Plan):
    args: Namespace
    cfg: RunConfig
    options: Options
    __setattr__ = object.__setattr__  # not frozen

    @property
    def saved(self) -> Checkpoint | None:
        return self.start.saved

    @property
    def compile_reason(self) -> str:
        return dict(self.notes)["Compile"]


def plan_run(args: Namespace, precision: Precision, world: World) -> Plan:
    # Those scripts have no line for CUDA graphs, so the report must not say that they are on.
    flags = Namespace(**vars(args) | {"cuda_graphs": None})
    made = plan.plan_run(as_options(flags), precision, world)
    old = Plan(*(getattr(made, f.name) for f in fields(made)))
    old.cfg = replace(old.cfg, speedups=replace(old.cfg.speedups, cuda_graphs=False))
    old.args = args
    return old
