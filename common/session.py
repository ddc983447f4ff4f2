"""The plumbing of a training script, in one import. None of it is part of the lesson.

parse_options         the command line, as Options
with_recorded_flags   the same, with the precision and the speed-ups of a run that is resumed
tune_allocator        on a CPU, keep the memory that one step frees for the next
plan_run              the settings, the tokens, the run's folder and any checkpoint
initial_model         the plain model, with its first weights, any --edit and any --lora
is_edited, why_edited whether a reader has changed that model
Run                   logs, evaluates and saves
warm_up               tries a pass, and returns the settings that work
keep_to_minutes       returns the settings with the number of steps that will end on time
clear_errors          turns a user's mistake into one short message
"""

from .building.architectures import initial_model, is_edited
from .edits.stock import why_edited
from .flags.options import Options
from .flags.parser import parse_options
from .planning.plan import plan_run
from .planning.resume import with_recorded_flags
from .planning.speedups import tune_allocator
from .run.pace import keep_to_minutes
from .run.runlog import Run
from .run.warmup import warm_up
from .support.errors import clear_errors

__all__ = [
    "Options",
    "Run",
    "clear_errors",
    "initial_model",
    "is_edited",
    "keep_to_minutes",
    "parse_options",
    "plan_run",
    "tune_allocator",
    "warm_up",
    "why_edited",
    "with_recorded_flags",
]
