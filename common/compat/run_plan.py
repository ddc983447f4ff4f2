"""In 0.2, plan_run took a Namespace, and a script could assign to its plan's `cfg`."""

from argparse import Namespace
from dataclasses import fields

from ..distributed import World
from ..formats.checkpoint import Checkpoint
from ..planning import plan, values
from ..precision import Precision
from .options import as_options


class Plan(values.Plan):
    """Only the fields of the class above are frozen."""

    args: Namespace

    @property
    def saved(self) -> Checkpoint | None:
        return self.start.saved

    @property
    def compile_reason(self) -> str:
        return self.execution.compile_reason


def plan_run(args: Namespace, precision: Precision, world: World) -> Plan:
    # Those scripts have no line for CUDA graphs, so the report must not say that they are on.
    flags = Namespace(**vars(args) | {"cuda_graphs": None})
    made = plan.plan_run(as_options(flags), precision, world)
    made = made.with_execution(made.execution.without("cuda_graphs"))
    old = Plan(*(getattr(made, f.name) for f in fields(made)))
    old.args = args
    return old
