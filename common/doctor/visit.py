"""One visit of the doctor: what it does in each step of the script.

After step 1, two steps are traced. A few are timed. Then each remedy that can be switched
from outside is timed against steps without it, in the order off, on, on, off.
"""

import os
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

import torch
import torch.distributed as dist
from torch._dynamo.convert_frame import FRAME_COMPILE_COUNTER

from ..measure.ratio import Ratio, paired_ratio
from ..support.allocator import has_glibc, keep_freed_memory
from ..support.errors import first_line
from .costs import COST_CHECKS
from .findings import FAULT_CHECKS, Finding, lost_updates, sample
from .remedies import find_limit, is_alone, replayed, suggestions
from .saves import SkippedSaves
from .steps import Seconds, Steps, Timings, training_seconds, weights_of
from .trace import Trace, leave_uncompiled
from .watching import HALF, Settings

# In the order in which they are tried: the likeliest gains first, as time may run out.
SWITCHED = ("emulated_precision", "missing_tf32", "bf16", "unfused_optimizer", "threads", "compile")
ALLOCATOR = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=100000000000 python ..."
PLAIN_STEPS, FEWEST_PAIRS, MOST_PAIRS = 7, 4, 8
COMPILE_SECONDS = 40  # compiling is tried only if so much time is left


class Enough(BaseException):
    """Raised inside the script to stop it. `except Exception` does not catch it."""


class Visit:
    def __init__(self, undo: ExitStack, seconds: float) -> None:
        self.undo, self.seconds, self.start = undo, seconds, time.monotonic()
        self.saves, self.settings = SkippedSaves(undo), Settings(undo)
        self.steps = Steps(undo, self._after_step)
        self.is_first_rank = os.environ.get("RANK", "0") in ("0", "-1")
        leave_uncompiled(uncompiled := undo.enter_context(ExitStack()))
        self._allow_compiling, self._plan = uncompiled.close, self._examine()
        self.notes: list[str] = []
        self.times_stopped, self.trying = 0, ""  # the remedy that is on just now

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the script. An error that is the doctor's doing only ends the visit."""
        try:
            yield
        except Enough:
            pass
        except Exception as error:
            if self.trying:
                self.notes.append(f"The script failed with {self.trying} on: {first_line(error)}")
            elif path := self.saves.missed_by(error):
                remedy = "" if self.steps.count else " Run it once without the doctor."
                self.notes.append(f"The script needed {path}, whose save was skipped.{remedy}")
            elif not self.times_stopped:
                raise
        finally:
            self._plan.close()  # which switches off whatever is on

    def _after_step(self) -> None:
        if self.steps.count == 1 and not self.times_stopped:  # also if another optimizer took over
            self._plan.close()
            self._plan, self.trying = self._examine(), ""
        if next(self._plan, "done") == "done":
            self.times_stopped += 1
            raise Enough

    def _examine(self) -> Generator[None, None, None]:
        """Each `yield` lets the script take one step."""
        self.findings: list[Finding] = []
        self.gains: dict[str, Ratio] = {}  # of a training step, from each kind of remedy alone
        self.limit: dict = {}
        self.timings = Timings()
        yield from self._trace()
        self._allow_compiling()
        yield from self._step()
        yield from self._time_the_allocator()
        for kind in SWITCHED:
            if any(finding.kind == kind and finding.switch for finding in self.findings):
                yield from self._time_in_pairs(kind)
        self.estimate()

    def _trace(self) -> Iterator[None]:
        self.settings.autocasts.clear()
        self.seen = seen = Trace(self.steps, self.settings)
        lost: list[Finding] = []
        try:
            with seen:
                for _ in range(2):
                    weights = weights_of(*self.steps.optimizers)
                    before = {weight: sample(weight) for weight in weights if weight.dtype in HALF}
                    yield
                    lost = list(lost_updates(seen, before))
                    if not self._has_time(1):
                        break
        finally:  # also if the script ends here
            seen.sum_up()
            for op in seen.history:
                self.timings.learn(op.phase, op.stack)
            checks = *FAULT_CHECKS, *COST_CHECKS, suggestions
            self.findings = lost + [finding for check in checks for finding in check(seen)]

    def _step(self, remedy: str = "") -> Generator[None, None, Seconds]:
        """Times one step, with that remedy switched on."""
        compiled = None
        with ExitStack() as undo:
            for switch in (f.switch for f in self.findings if f.kind == remedy and f.switch):
                self.trying = remedy
                undo.callback(switch, False)
                switch(True)
            while self._agreed(compiled != FRAME_COMPILE_COUNTER.total()):
                compiled = FRAME_COMPILE_COUNTER.total()
                yield  # again, if the step compiled something
        self.trying = ""
        return self.timings.add(self.steps.last, remedy)

    def _several_steps(self) -> Generator[None, None, list[float]]:
        """Returns each step's processor time, as a multiple of its part outside the system."""
        factors: list[float] = []
        while len(factors) < PLAIN_STEPS and self._has_time(1 if len(factors) < 3 else 30):
            start = os.times()
            yield from self._step()
            end = os.times()
            factors.append(1 + (end.system - start.system) / (end.user - start.user + 0.01))
        return factors

    def _time_the_allocator(self) -> Iterator[None]:
        """Freed memory goes back to Linux, which spends system time on handing it out again.

        A heap that has grown stays so. So this remedy stays on, and its pairs are before and after.
        """
        before = yield from self._several_steps()
        is_wasteful = self._agreed(median(before or [1])) > 1.03 and has_glibc()
        if not (is_wasteful and self.steps.device.type == "cpu" and self._has_time(3)):
            return
        self.undo.callback(keep_freed_memory, False)
        keep_freed_memory(True)
        for _ in range(3 if self._has_time(30) else 1):  # the heap grows
            yield from self._step("allocator")
        self.timings.baseline = []
        after = yield from self._several_steps()
        if (pairs := min(len(before), len(after))) > 1:
            # A machine's drift blurs the first of these, and a short step the second.
            by_clock = gain_between(self.timings.plain[-pairs:], self.timings.baseline[-pairs:])
            by_system_time = paired_ratio(before[-pairs:], after[-pairs:])
            self.gains["allocator"] = min(by_clock, by_system_time, key=lambda r: r.high / r.low)
            self.findings.append(Finding("allocator", None, "", ALLOCATOR))

    def _time_in_pairs(self, kind: str) -> Iterator[None]:
        if not self._has_time(4, COMPILE_SECONDS if kind == "compile" else 0):
            self.notes.append(f"There was no time to try {kind}: raise --seconds.")
            return
        if kind == "compile":
            self.estimate()  # in case compiling takes all the time that is left
        if self._has_time(30):
            yield from self._step(kind)  # its first step sets things up
        steps: dict[str, list[Seconds]] = {"": [], kind: []}
        for pairs in range(1, MOST_PAIRS + 1):
            for remedy in ("", kind) if pairs % 2 else (kind, ""):
                steps[remedy].append((yield from self._step(remedy)))
            if pairs > 1:
                self.gains[kind] = gain = gain_between(steps[""], steps[kind], kind)
            is_clear = pairs >= FEWEST_PAIRS and (gain.is_within() or gain.high < 1)
            more_steps = 2 if pairs < FEWEST_PAIRS else 20
            if not (self._agreed(not is_clear) and self._has_time(more_steps)):
                return

    def _has_time(self, steps: int, more_seconds: float = 0) -> bool:
        recent = [sum(step.values()) for step in self.timings.every[-5:]]
        needed = steps * median(recent or [self.steps.last_seconds]) + more_seconds
        return self._agreed(time.monotonic() - self.start + needed) < self.seconds

    def _agreed(self, value: float) -> float:
        """The largest over the ranks. They must all decide alike, or some would wait for ever."""
        if is_alone():
            return value
        largest = torch.tensor(float(value), dtype=torch.float32, device=self.steps.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.item()

    def estimate(self) -> None:
        """Times what needs no step of the script's, unless that was done already."""
        if not self.limit and self.timings.plain and self.seen.matmuls() and self.is_first_rank:
            no_autocast = torch.autocast(self.steps.device.type, enabled=False)
            with torch.enable_grad(), no_autocast, torch.device("cpu"):  # whatever the script set
                self.limit = find_limit(self.seen, self.timings.mean_step())
                self.gains |= replayed(self.seen, self.findings, self.timings.base())


def gain_between(off: list[Seconds], on: list[Seconds], remedy: str = "") -> Ratio:
    seconds = [training_seconds(step) for step in off + on]
    if remedy == "unfused_optimizer":  # the rest of the step would add only noise
        rest = median(training_seconds(step) - step["optimizer"] for step in off + on)
        seconds = [rest + step["optimizer"] for step in off + on]
    return paired_ratio(seconds[: len(off)], seconds[len(off) :])
