"""The contestant's end of turns.py: wait for an order, take the steps, and report their seconds.

As a program, it runs one of the chapter's scripts as it is, but makes its loop wait for its turns:
python bench/paired/contestant.py 01_opt_single_gpu FLAGS...
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from common.distributed import World
from common.measure.counts import StepCounter, totals
from common.measure.memory import peak_bytes
from common.measure.timing import now

REPLY = "reply to the referee: "  # This tells our lines from whatever else the program prints.


def turns(world: World, compile_seconds: float = 0.0) -> Iterator[StepCounter | None]:
    """Yields before each step, once that step may start. If the step is to be counted, it yields
    the counter to take it under."""
    while line := world.gather(sys.stdin.readline() if world.is_main else "")[0]:
        order = json.loads(line)
        counter = StepCounter(world.device.type) if order.get("count") else None
        start = now(world.device)
        for _ in range(order["steps"]):
            yield counter
        reply: dict = {"seconds": now(world.device) - start, "compile_seconds": compile_seconds}
        if counter:
            reply["counts"] = totals(counter.kernels, order["as_if_compiled"])
        wait_until_idle()
        reply["peak_memory_bytes"] = max(world.gather(peak_bytes(world.device)[0]))
        if world.is_main:
            print(f"\n{REPLY}{json.dumps(reply)}", flush=True)
    sys.exit()  # The referee has gone.


def wait_until_idle() -> None:
    """After their work, OpenMP's threads spin for a while, which would slow the next turn."""
    for _ in range(30):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def main() -> None:
    from common.run.runlog import Run  # only here, so that it adds nothing to a peer's memory

    all_steps, end_step, counting = Run.steps, Run.end_step, ExitStack()

    def steps_in_turns(run: Run) -> Iterator[int]:
        my_turns = turns(run.world, run.clock.other_seconds.get("compiling", 0.0))
        for step in all_steps(run):
            if counter := next(my_turns):
                counting.enter_context(counter)
            yield step

    def end_step_uncounted(run: Run, *results: Any, **named: Any) -> None:
        """The log is timed with the step. It is not counted, as its work depends on the clock."""
        counting.close()
        end_step(run, *results, **named)

    Run.steps, Run.end_step = steps_in_turns, end_step_uncounted  # type: ignore[assignment]
    # Unlike import_module, __import__ also finds the script in the installed package.
    __import__(f"ch05_training_speed.{sys.argv.pop(1)}", None, None, ["main"]).main()


if __name__ == "__main__":
    main()
