"""One visit of the doctor: what it does in each step of the script, and what it concludes.

After step 1, two steps are traced. A few are timed. Then each remedy that can be switched
from outside is timed against steps without it, in the order off, on, on, off.
"""

import os
import platform
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from statistics import median

import torch
import torch.distributed as dist
from torch._dynamo.convert_frame import FRAME_COMPILE_COUNTER

from ..support.errors import UserError, first_line
from .costs import find_costs
from .estimates import replayed, slow_phases
from .faults import find_faults, lost_updates, sample_16_bit_weights
from .findings import SAME, Evidence, Finding, Remedy
from .report import Report
from .saves import SkippedSaves
from .settings import Settings
from .steps import Step, Steps
from .switches import ALLOCATOR_VARIABLES, Switch, find_switches, reusing_memory
from .timings import Timings, find_limit
from .trace import Trace, uncompiled

PLAIN_STEPS, FEWEST_PAIRS, MOST_PAIRS = 8, 4, 8
COMPILE_SECONDS = 40  # compiling is tried only if so much time is left


class Enough(BaseException):
    """Raised inside the script to stop it. `except Exception` does not catch it."""


class Visit:
    def __init__(self, undo: ExitStack, seconds: float) -> None:
        self.seconds, self.start, self.times_stopped = seconds, time.monotonic(), 0
        self.saves, self.settings = SkippedSaves(undo), Settings(undo)
        self.steps = Steps(undo, self._after_step)
        self._uncompiled = undo.enter_context(ExitStack())
        self._uncompiled.enter_context(uncompiled())
        self._begin()
        undo.callback(lambda: self.plan.close())  # which switches off whatever is on

    def _begin(self) -> None:
        self.seen, self.timings = Evidence(self.settings, Trace(self.steps)), Timings()
        self.findings: list[Finding] = []
        self.switches: list[Switch] = []
        self.notes: list[str] = []
        self.trying = ""  # the remedy that is on just now
        self.estimates: list[Remedy] = []
        self.limit: dict = {}
        self.plan = self._plan()

    def _after_step(self) -> None:
        if self.steps.count == 1 and not self.times_stopped:  # also if another optimizer took over
            self.plan.close()
            self._begin()
        try:
            next(self.plan)
        except StopIteration:
            self.times_stopped += 1
            raise Enough from None

    def _plan(self) -> Generator[None, None, None]:
        """Each `yield` lets the script take one step."""
        plain, later = self.timings.plain, self.timings.later
        yield from self._trace()
        self._uncompiled.close()
        yield from self._time(plain)
        start, start_of_system = time.monotonic(), os.times().system
        while len(plain) < PLAIN_STEPS and self._has_time(1 if len(plain) < 3 else 30):
            yield from self._time(plain)
        # Freed memory goes back to Linux, which spends system time on handing it out again.
        system_share = (os.times().system - start_of_system) / (time.monotonic() - start + 0.1)
        has_glibc = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
        is_wasteful = agreed(system_share, self.steps.device) > 0.03 and has_glibc
        with ExitStack() as settled:
            # The allocator's noise would drown the other gains, so its remedy stays on.
            if is_wasteful and self.steps.device.type == "cpu" and self._has_time(3):
                edits: list = [(None, ALLOCATOR_VARIABLES)]
                self.switches.append(Switch("allocator", reusing_memory, edits, SAME, plain, later))
                settled.enter_context(reusing_memory())
                for _ in range(3 if self._has_time(30) else 1):  # the heap grows to its full size
                    yield from self._time()
            for switch in find_switches(self.seen, self.findings, is_alone()):
                yield from self._time_in_pairs(switch)
            while len(later) < len(plain) and self._has_time(1):
                yield from self._time(later)
            self._estimate()

    def _trace(self) -> Iterator[None]:
        seen, lost = self.seen, []
        self.settings.autocasts.clear()
        try:
            with seen.trace.recording():
                for _ in range(2):
                    weights = sample_16_bit_weights(seen)
                    yield
                    lost = list(lost_updates(seen, weights))
                    # Reading one of the older switches may raise.
                    seen.tf32_is_on = torch.backends.cuda.matmul.fp32_precision == "tf32"
                    seen.autocasts = sorted(self.settings.autocasts, key=str)
                    if not self._has_time(1):
                        break
        finally:  # also if the script ends here
            for op in seen.trace.operators:
                self.timings.learn(op.phase, op.stack)
            self.findings = find_faults(seen) + lost + find_costs(seen)

    def _time(self, *lists: list[Step]) -> Iterator[None]:
        compiled = None
        while agreed(compiled != FRAME_COMPILE_COUNTER.total(), self.steps.device):
            compiled = FRAME_COMPILE_COUNTER.total()
            yield  # again, if the step compiled something
        self.timings.add(self.steps.last)
        for steps in lists:
            steps.append(self.steps.last)

    def _time_in_pairs(self, switch: Switch) -> Iterator[None]:
        if not self._has_time(4, COMPILE_SECONDS if switch.name == "compile" else 0):
            self.notes.append(f"There was no time to try {switch.name}: raise --seconds.")
            return
        if switch.name == "compile":
            self._estimate()  # in case compiling takes all the time that is left
        self.switches.append(switch)
        if self._has_time(30):
            with self._switched_on(switch):
                yield  # its first step sets things up
        for pair in range(1, MOST_PAIRS + 1):
            for is_on in (False, True) if pair % 2 else (True, False):
                with self._switched_on(switch) if is_on else nullcontext():
                    lists = [switch.on] if is_on else [switch.off, self.timings.later]
                    yield from self._time(*lists)
            remedy = switch.remedy(self.timings) if pair >= FEWEST_PAIRS else None
            is_clear = remedy and (remedy.ratio.is_within() or remedy.ratio.high < 1)
            is_unclear = agreed(not is_clear, self.steps.device)
            if not is_unclear or not self._has_time(2 if pair < FEWEST_PAIRS else 20):
                return

    @contextmanager
    def _switched_on(self, switch: Switch) -> Iterator[None]:
        self.trying = switch.name
        with switch.turn_on():
            yield
        self.trying = ""

    def _has_time(self, steps: int, more_seconds: float = 0) -> bool:
        recent = self.timings.every[-5:] or [self.steps.last]
        needed = steps * median(step.total for step in recent) + more_seconds
        return agreed(time.monotonic() - self.start + needed, self.steps.device) < self.seconds

    def _estimate(self) -> None:
        seen, timings = self.seen, self.timings
        if not self.limit and timings.plain and seen.matmuls() and is_first_rank():
            no_autocast = torch.autocast(seen.device.type, enabled=False)
            with torch.enable_grad(), no_autocast, torch.device("cpu"):  # whatever the script set
                self.limit = find_limit(seen, timings.mean_step())
                self.estimates = list(replayed(seen, self.findings, timings.base()))

    def excuses(self, error: BaseException) -> bool:
        """Whether it is our doing that the script ended with this error."""
        if self.trying:
            self.notes.append(f"The script failed with {self.trying} on: {first_line(error)}")
        elif path := self.saves.missed_by(error):
            self.notes.append(f"The script needed {path}, whose save was skipped.")
            if not self.steps.count:
                raise UserError(f"{self.notes[-1]} Run it once without the doctor.") from error
        return bool(self.trying or self.saves.missed_by(error) or self.times_stopped)

    def report(self) -> Report:
        seen, timings, notes = self.seen, self.timings, list(self.notes)
        self._estimate()
        if not timings.plain and seen.operators:
            timings.plain.append(timings.add(self.steps.last))
            notes.append("Only a traced step could be timed, and tracing slows it.")
        slow = list(slow_phases(timings)) if len(timings.plain) > 1 else []
        remedies = [remedy for switch in self.switches if (remedy := switch.remedy(timings))]
        remedies += self.estimates + [remedy for _, remedy in slow]
        if not self.times_stopped and not self.trying:
            notes.append("The script ended before the doctor had finished. More steps tell more.")
        if seen.operators and not any(op.flops for op in seen.forward):
            notes.append("The forward pass showed no matmul. A CUDA graph hides its operators.")
        if seen.tf32_is_on and not seen.hardware.tf32:
            notes.append(f"TF32 is switched on, but {seen.hardware.name} has none.")
        elif seen.tf32_is_on and seen.autocasts and not seen.matmuls(torch.float32):
            notes.append("TF32 is on, but can act only outside the autocast.")
        return Report(
            seen.hardware.name,
            self.steps.count,
            self.findings + [finding for finding, _ in slow],
            sorted(remedies, key=lambda remedy: -remedy.ratio.gain),
            timings.mean_step() if timings.plain else {},
            self.limit,
            seen.trace.peak,
            notes,
            self.saves.paths,
        )


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") in ("0", "-1")


def is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def agreed(value: float, device: torch.device) -> float:
    """The largest over the ranks. They must all decide alike, or some would wait for ever."""
    if is_alone():
        return value
    largest = torch.tensor(float(value), dtype=torch.float32, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.item()
