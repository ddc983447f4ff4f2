"""The plumbing of a training script, in one import. None of it is part of the lesson."""

from .building.architectures import initial_model, is_edited  # the plain model, and any --edit
from .edits.stock import why_edited  # what a reader has changed in the model, or ""
from .flags.options import Options  # what was asked for
from .flags.parser import parse_options  # reads that from the command line
from .planning.plan import plan_run  # the settings, the tokens, the folder and any checkpoint
from .planning.resume import with_recorded_flags  # the precision and speed-ups of a resumed run
from .planning.speedups import tune_allocator  # a CPU keeps what one step frees for the next
from .run.pace import keep_to_minutes  # returns the settings that will end the run on time
from .run.runlog import Run  # logs, evaluates and saves
from .run.warmup import warm_up  # tries a pass, and returns the settings that work
from .support.errors import clear_errors  # turns a user's mistake into one short message
