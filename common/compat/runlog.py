"""Up to 0.4, a Run itself applied the decisions that today's scripts apply."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..config import RunConfig
from ..run.pace import keep_to_minutes
from ..run.runlog import Run
from ..run.warmup import warm_up


def apply_decisions(run: Run, forward: Callable) -> None:
    held, steps, end_step = run.cfg, run.steps, run.end_step

    def apply(cfg: RunConfig) -> None:
        vars(held).update(vars(run.record(cfg)))  # before 0.4, a script kept its first cfg

    def paced_steps() -> Iterator[int]:
        for step in steps():
            apply(keep_to_minutes(run))
            yield step

    def end_step_and_check_tricks(*results: Any, **named: Any) -> None:
        states = run.optimizer.state.values() if not run.step and held.average_weights else ()
        if states and all("average" not in state for state in states):
            apply(replace(held, share_spelling=False, average_weights=False, soften=1.0))
            run.progress.say(
                "Note: this script does not call ShortTextTricks as today's 01 does, so it shares "
                "no spelling, averages no weights and softens no logits."
            )
        end_step(*results, **named)

    apply(warm_up(run, forward))
    run.plan.data.micro_batch_size = run.cfg.micro_batch_size
    vars(run).update(steps=paced_steps, end_step=end_step_and_check_tricks)
