"""The contestant's end of turns.py: wait for an order, take the steps, and report their seconds."""

import json
import sys
import time
from collections.abc import Iterator

from common.distributed import World
from common.measure.counts import StepCounter, totals
from common.measure.memory import peak_bytes
from common.measure.timing import now

REPLY = "reply to the referee: "  # This tells our lines from whatever else the program prints.


def turns(world: World, compile_seconds: float = 0.0) -> Iterator[StepCounter | None]:
    """Yields before each step, once that step may start. If the step is to be counted, it yields
    the counter to take it under."""
    reply: dict = {"compile_seconds": compile_seconds}
    while True:
        wait_until_idle()
        reply["peak_memory_bytes"] = max(world.gather(peak_bytes(world.device)[0]))
        if world.is_main:
            print(f"\n{REPLY}{json.dumps(reply)}", flush=True)
        line = world.gather(sys.stdin.readline() if world.is_main else "")[0]
        if not line:  # The referee has gone.
            sys.exit()
        order = json.loads(line)
        counter = StepCounter(world.device.type) if order.get("count") else None
        start = now(world.device)
        for _ in range(order["steps"]):
            yield counter
        reply = {"seconds": now(world.device) - start}
        if counter:
            reply["counts"] = totals(counter.kernels, order["as_if_compiled"])


def wait_until_idle() -> None:
    """After their work, OpenMP's threads spin for a while, which would slow the next turn."""
    for _ in range(30):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return
