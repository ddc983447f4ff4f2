"""Make a run of --minutes end on time, although the machine's speed drifts.

The learning rate's schedule is cut into equal stretches, and a run's pace is the list of steps at
which they end. Now and then, the stretches that have not begun are made longer or shorter, to fill
the time that is left. The others never change, so the final list repeats the run exactly.
"""

from bisect import bisect_left
from dataclasses import replace

from ..config import RunConfig
from ..planning.defaults import even_pace
from ..planning.modern import most_steps
from .runlog import Run

FEWEST_TIMED = 4  # steps
RECENT_SHARE = 0.15  # of the steps. These say more about the time to come than the whole run does.


def keep_to_minutes(run: Run) -> RunConfig:
    """The settings for the next step. Under --minutes, their number of steps follows the clock.

    A checkpoint fixes that number for good, so that a run resumes from it exactly.
    """
    cfg, step = run.cfg, run.step
    # Also look after steps 1, 2, 4, 8 and so on, as a checkpoint may come before any stretch ends.
    is_due = step in cfg.pace or step.bit_count() == 1
    if not cfg.minutes or not cfg.pace or run.saved_step or not is_due:
        return cfg
    seconds = run.seconds_at[step] = run.clock.train_seconds + run.clock.since_lap()
    current = bisect_left(cfg.pace, step)  # where the stretch that is under way ends
    stretches = len(cfg.pace) - 1 - current
    if step < FEWEST_TIMED or not stretches:
        return cfg
    since = max(s for s in run.seconds_at if s <= max(step - RECENT_SHARE * cfg.steps, 1))
    steps_left = (60 * cfg.minutes - seconds) * (step - since) / (seconds - run.seconds_at[since])
    last = min(step + run.world.gather(steps_left)[0], most_steps(cfg, run.plan.data.dataset))
    first = cfg.pace[current]
    pace = cfg.pace[:current] + even_pace(first, max(round(last), first + stretches), stretches)
    return run.record(replace(cfg, steps=pace[-1], pace=pace))
