"""One visit of the doctor: what it does in each step of the script, and what it concludes.

After step 1, two steps are traced. A few are timed. Then each remedy that can be switched
from outside is timed against steps without it, in the order off, on, on, off.
"""

import os
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from statistics import median

import torch
import torch.distributed as dist
from torch._dynamo.convert_frame import FRAME_COMPILE_COUNTER

from ..support.allocator import has_glibc
from ..support.errors import UserError, first_line
from .costs import find_costs
from .estimates import find_limit, replayed, slow_phases
from .faults import find_faults, lost_updates, sample_16_bit_weights
from .findings import Evidence, Finding, Remedy
from .report import as_json
from .saves import SkippedSaves
from .steps import Seconds, Steps, Timings
from .switches import ALLOCATOR, Switch, find_switches
from .trace import Trace, leave_uncompiled
from .watching import Settings

PLAIN_STEPS, FEWEST_PAIRS, MOST_PAIRS = 8, 4, 8
COMPILE_SECONDS = 40  # compiling is tried only if so much time is left


class Enough(BaseException):
    """Raised inside the script to stop it. `except Exception` does not catch it."""


class Visit:
    def __init__(self, undo: ExitStack, seconds: float) -> None:
        self.undo, self.seconds, self.start = undo, seconds, time.monotonic()
        self.saves, self.settings = SkippedSaves(undo), Settings(undo)
        self.steps = Steps(undo, self._after_step)
        leave_uncompiled(uncompiled := undo.enter_context(ExitStack()))
        self._allow_compiling, self.plan = uncompiled.close, self._plan()
        self.notes: list[str] = []
        self.times_stopped, self.trying = 0, ""  # the remedy that is on just now
        undo.callback(lambda: self.plan.close())  # which switches off whatever is on

    def _after_step(self) -> None:
        if self.steps.count == 1 and not self.times_stopped:  # also if another optimizer took over
            self.plan.close()
            self.plan, self.trying = self._plan(), ""
        try:
            next(self.plan)
        except StopIteration:
            self.times_stopped += 1
            raise Enough from None

    def _plan(self) -> Generator[None, None, None]:
        """Each `yield` lets the script take one step."""
        self.timings, self.tried_allocator = Timings(), False
        self.findings: list[Finding] = []
        self.remedies: dict[str, Remedy] = {}
        self.limit: dict = {}
        plain, later = self.timings.plain, self.timings.later
        yield from self._trace()
        self._allow_compiling()
        yield from self._time(plain)
        start, start_of_system = time.monotonic(), os.times().system
        while len(plain) < PLAIN_STEPS and self._has_time(1 if len(plain) < 3 else 30):
            yield from self._time(plain)
        # Freed memory goes back to Linux, which spends system time on handing it out again.
        system_share = (os.times().system - start_of_system) / (time.monotonic() - start + 0.1)
        is_wasteful = self._agreed(system_share) > 0.03 and has_glibc()
        if is_wasteful and self.steps.device.type == "cpu" and self._has_time(3):
            # A heap that has grown stays so, and the allocator's noise would drown the other gains.
            # So this remedy stays on, and its pairs are steps before and after.
            self.tried_allocator = True
            self.undo.callback(ALLOCATOR.turn, False)
            ALLOCATOR.turn(True)
            for _ in range(3 if self._has_time(30) else 1):  # the heap grows to its full size
                yield from self._time()
        for switch in find_switches(self.seen, self.findings, is_alone()):
            yield from self._time_in_pairs(switch)
        while len(later) < len(plain) and self._has_time(1):
            yield from self._time(later)
        self._estimate()

    def _trace(self) -> Iterator[None]:
        self.settings.autocasts.clear()
        trace, lost = Trace(self.steps), []
        self.seen = Evidence(trace, self.settings)  # in case the script hangs in these steps
        try:
            with trace:
                for _ in range(2):
                    weights = sample_16_bit_weights(self.steps)
                    yield
                    lost = list(lost_updates(self.steps, self.settings, weights))
                    if not self._has_time(1):
                        break
        finally:  # also if the script ends here
            trace.finish()
            for op in trace.operators:
                self.timings.learn(op.phase, op.stack)
            self.seen = Evidence(trace, self.settings)
            self.findings = find_faults(self.seen) + lost + find_costs(self.seen)

    def _time(self, *lists: list[Seconds]) -> Iterator[None]:
        compiled = None
        while self._agreed(compiled != FRAME_COMPILE_COUNTER.total()):
            compiled = FRAME_COMPILE_COUNTER.total()
            yield  # again, if the step compiled something
        seconds = self.timings.add(self.steps.last)
        for steps in lists:
            steps.append(seconds)

    def _time_with(self, switch: Switch, *lists: list[Seconds]) -> Iterator[None]:
        self.trying = switch.name
        switch.turn(True)
        try:
            yield from self._time(*lists)
        finally:
            switch.turn(False)
        self.trying = ""

    def _time_in_pairs(self, switch: Switch) -> Iterator[None]:
        if not self._has_time(4, COMPILE_SECONDS if switch.name == "compile" else 0):
            self.notes.append(f"There was no time to try {switch.name}: raise --seconds.")
            return
        if switch.name == "compile":
            self._estimate()  # in case compiling takes all the time that is left
        if self._has_time(30):
            yield from self._time_with(switch)  # its first step sets things up
        off: list[Seconds] = []
        on: list[Seconds] = []
        for pair in range(1, MOST_PAIRS + 1):
            turns = self._time(off, self.timings.later), self._time_with(switch, on)
            for turn in turns if pair % 2 else reversed(turns):
                yield from turn
            if pair > 1:
                self.remedies[switch.name] = remedy = switch.remedy(off, on)
            is_clear = pair >= FEWEST_PAIRS and (remedy.ratio.is_within() or remedy.ratio.high < 1)
            is_unclear = self._agreed(not is_clear)
            if not is_unclear or not self._has_time(2 if pair < FEWEST_PAIRS else 20):
                return

    def _has_time(self, steps: int, more_seconds: float = 0) -> bool:
        recent = self.timings.every[-5:] or [self.steps.last.seconds]
        needed = steps * median(sum(step.values()) for step in recent) + more_seconds
        return self._agreed(time.monotonic() - self.start + needed) < self.seconds

    def _agreed(self, value: float) -> float:
        """The largest over the ranks. They must all decide alike, or some would wait for ever."""
        if is_alone():
            return value
        largest = torch.tensor(float(value), dtype=torch.float32, device=self.steps.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.item()

    def _estimate(self) -> None:
        seen, timings = self.seen, self.timings
        if not self.limit and timings.plain and seen.matmuls() and is_first_rank():
            no_autocast = torch.autocast(seen.device.type, enabled=False)
            with torch.enable_grad(), no_autocast, torch.device("cpu"):  # whatever the script set
                self.limit = find_limit(seen, timings.mean_step())
                self.remedies |= {r.name: r for r in replayed(seen, self.findings, timings.base())}

    def excuses(self, error: BaseException) -> bool:
        """Whether it is our doing that the script ended with this error."""
        if self.trying:
            self.notes.append(f"The script failed with {self.trying} on: {first_line(error)}")
        elif path := self.saves.missed_by(error):
            self.notes.append(f"The script needed {path}, whose save was skipped.")
            if not self.steps.count:
                raise UserError(f"{self.notes[-1]} Run it once without the doctor.") from error
        return bool(self.trying or self.saves.missed_by(error) or self.times_stopped)

    def report(self) -> dict:
        self._estimate()
        seen, timings, notes = self.seen, self.timings, list(self.notes)
        findings, remedies = list(self.findings), list(self.remedies.values())
        if not timings.plain and seen.operators:
            timings.plain.append(timings.add(self.steps.last))
            notes.append("Only a traced step could be timed, and tracing slows it.")
        for finding, remedy in slow_phases(timings) if len(timings.plain) > 1 else ():
            findings.append(finding)
            remedies.append(remedy)
        if self.tried_allocator and len(after := timings.later[: len(timings.plain)]) > 1:
            remedies.append(ALLOCATOR.remedy(timings.plain, after))
        if not self.times_stopped and not self.trying:
            notes.append("The script ended before the doctor had finished. More steps tell more.")
        if seen.operators and not any(op.flops for op in seen.forward):
            notes.append("The forward pass showed no matmul. A CUDA graph hides its operators.")
        if seen.tf32_is_on and not seen.hardware.tf32:
            notes.append(f"TF32 is switched on, but {seen.hardware.name} has none.")
        elif seen.tf32_is_on and seen.autocasts and not seen.matmuls(torch.float32):
            notes.append("TF32 is on, but can act only outside the autocast.")
        return {
            "device": seen.hardware.name,
            "steps": self.steps.count,
            **as_json(findings, remedies, timings.mean_step() if timings.plain else {}),
            **self.limit,
            "peak_bytes": {str(holder): size for holder, size in (+seen.trace.peak).most_common()},
            "notes": notes,
            "skipped_saves": list(map(str, self.saves.paths)),
        }


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") in ("0", "-1")


def is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)
