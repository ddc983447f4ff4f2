"""Find the steps of a loop that we did not write, and say what their time was spent on.

torch tells us when backward and the optimizer start and end. Nothing tells us what the script does
in between, so its stack is sampled a few dozen times a step.
"""

import os
import signal
import threading
from _thread import interrupt_main
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from statistics import fmean, median
from time import perf_counter
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_update
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_update

from ..measure.timing import now
from .watching import Place, Stack, current_stack, intercept

PHASES = ("data", "forward", "backward", "optimizer", "evaluation", "other")
BETWEEN = "between"  # the phase that is neither backward nor the optimizer
SAMPLE_SIGNAL = getattr(signal, "SIGBREAK" if os.name == "nt" else "SIGPROF")  # never really sent
Step = list[tuple[str, Stack, float]]  # its laps, each with its phase, its stack and its seconds
Seconds = dict[str, float]  # by phase


class Steps:
    """A step lasts from one update by the first optimizer to its next.

    So it holds all the micro-batches, and one update by each of the other optimizers.
    """

    def __init__(self, undo: ExitStack, after_step: Callable[[], None]) -> None:
        self.after_step, self.device, self.count = after_step, torch.device("cpu"), 0
        self.optimizers: list[Optimizer] = []
        self.current: Step = []
        self.last, self.last_seconds = self.current, 0.0
        self.phase, self.stack = BETWEEN, Stack()  # and the call that began the phase
        self._mark, self._depth = perf_counter(), 0
        self._updated: list[Optimizer] = []  # in this step
        uncompiled, stopped = torch.compiler.disable, threading.Event()
        undo.enter_context(before_each_update(uncompiled(self._before_update)))
        undo.enter_context(after_each_update(uncompiled(self._after_update)))
        intercept(undo, uncompiled(self._backward), "torch.autograd._engine_run_backward")
        intercept(undo, self._scaled_update, "torch.amp.GradScaler.step")
        if threading.current_thread() is threading.main_thread():
            usual = signal.signal(SAMPLE_SIGNAL, uncompiled(self._sample))
            undo.callback(signal.signal, SAMPLE_SIGNAL, usual)
            timer = threading.Thread(target=self._ask_for_samples, args=(stopped,), daemon=True)
            timer.start()
            undo.callback(timer.join)
            undo.callback(stopped.set)

    @property
    def is_recording_a_graph(self) -> bool:
        """Nothing may wait for the GPU while a CUDA graph is being recorded."""
        gpu = torch.get_device_module(self.device)
        return self.device.type == "cuda" and gpu.is_current_stream_capturing()

    def _lap(self, ended: str, begins: str) -> None:
        """Books the time since the last lap, and the work that is still in a GPU's queue."""
        self.phase, start = "doctor", self._mark
        self._mark = perf_counter() if self.is_recording_a_graph else now(self.device)
        self.current.append((ended, self.stack, self._mark - start))
        self.stack, self.phase = current_stack(), begins

    def _backward(self, backward: Callable, *args: Any, **kwargs: Any) -> Any:
        if self.phase != BETWEEN:
            return backward(*args, **kwargs)
        self._lap("forward", "backward")
        try:
            return backward(*args, **kwargs)
        finally:
            self._lap("backward", BETWEEN)

    def _before_update(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> Any:
        self._depth += 1  # one optimizer may call another
        if self.phase != BETWEEN:
            return None
        self._lap("other", "optimizer")
        closure: Any = kwargs.get("closure") or next(iter(args[1:]), None)

        def timed_closure() -> Any:  # L-BFGS and Lightning run forward and backward in here
            self._lap("optimizer", BETWEEN)
            loss = closure()
            self._lap("other", "optimizer")
            return loss

        return (args[:1], kwargs | {"closure": timed_closure}) if callable(closure) else None

    def _after_update(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        self._depth -= 1
        if self._depth or self.phase != "optimizer":
            return
        self._lap("optimizer", BETWEEN)
        self._updated.append(optimizer)
        # If the first one falls silent, it was only a trial, or an earlier stage of training.
        if not self.optimizers or self._updated.count(optimizer) > (2 if self.count < 2 else 11):
            self.optimizers, self._updated, self.count = [optimizer], [], 0
            self.device = weights_of(optimizer)[0].device
        if optimizer is self.optimizers[0] and not self.is_recording_a_graph:
            self.optimizers = list(dict.fromkeys([optimizer, *self._updated]))
            self.phase, self.last, self._updated = "doctor", self.current, []
            self.count, self.last_seconds = self.count + 1, sum(lap[-1] for lap in self.last)
            try:
                self.after_step()
            finally:
                self.current, self._mark, self.phase = [], now(self.device), BETWEEN

    def _scaled_update(self, step: Callable, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """After an overflow the scaler leaves out the update. Two passes must not count as one."""
        before = self.count, len(self._updated)
        result = step(scaler, *args, **kwargs)
        if before == (self.count, len(self._updated)):
            self.current, self._mark = [], perf_counter()
        return result

    def _ask_for_samples(self, stopped: threading.Event) -> None:
        """Reading the stack of another thread can crash Python, so that thread reads its own."""
        while not stopped.wait(min(max(self.last_seconds / 50, 0.001), 0.05)):
            if self.phase == BETWEEN and self.count:
                interrupt_main(SAMPLE_SIGNAL)

    def _sample(self, *signal_arguments: Any) -> None:
        """Runs as soon as the script's current call returns, and so still on that call's line."""
        if self.phase == BETWEEN:
            start, self._mark = self._mark, perf_counter()
            self.current.append((BETWEEN, current_stack(), self._mark - start))


class Timings:
    """Gives each sample a phase, from what the trace saw below each line of the loop.

    If a line only ever makes a batch, any time below it is for data, even if it was spent asleep.
    """

    def __init__(self) -> None:
        self.every: list[Seconds] = []  # the steps that were timed
        self.plain: list[Seconds] = []  # those with no remedy on
        self.baseline = self.plain  # or, once the allocator's is on, those with no other
        self.lines: dict[str, list[Place]] = defaultdict(list)  # of the samples, by phase
        self._below: dict[tuple[Place, ...], set[str]] = defaultdict(set)  # phases, by call path
        self._forward_lines: set[Place] = set()

    def learn(self, phase: str, stack: Stack) -> None:
        for depth in range(1, len(stack.places) + 1):
            self._below[stack.places[:depth]].add(phase)
        if phase == "forward":
            self._forward_lines.add(stack.innermost())

    def add(self, step: Step, remedy: str = "") -> Seconds:
        for phase, stack, _ in step:  # the model, on a path that does not train, is evaluated
            is_in_model = stack.module_depth or stack.compiled_depth
            runs_model = is_in_model or stack.innermost() in self._forward_lines
            if phase == BETWEEN and runs_model and self._locate(stack)[0] == "other":
                self.learn("evaluation", stack)
        self.every.append(total := dict.fromkeys(PHASES, 0.0))
        for phase, stack, seconds in step:
            if phase == BETWEEN:
                phase, line = self._locate(stack)
                self.lines[phase].append(line)
            total[phase] += seconds
        if not remedy:
            self.baseline.append(total)
        return total

    def _locate(self, stack: Stack) -> tuple[str, Place]:
        """The phase, and the line to name for it. Of an evaluation, that is the loop's call."""
        places = stack.places[: stack.compiled_depth or None]  # the compiler's lines are its own
        below = [self._below[places[: n + 1]] for n in range(len(places))] or [set()]
        # At this depth the stack leaves the training loop.
        depth = min(1 + sum(bool(p & {"backward", "optimizer"}) for p in below), len(below))
        phases = below[depth - 1]
        if "forward" in phases:  # a function may both fetch the batch and run the model
            return "data" if {"data"} in below[depth:] else "forward", stack.own()
        if "evaluation" in phases:
            return "evaluation", stack.own(depth)
        return "data" if "data" in phases or stack.iterator_depth >= depth else "other", stack.own()

    def mean_step(self) -> Seconds:
        """Evaluations are rare, so they are sought in every step."""
        mean = {phase: fmean(step[phase] for step in self.plain) for phase in PHASES}
        return mean | {"evaluation": fmean(step["evaluation"] for step in self.every)}

    def base(self) -> float:
        """The seconds of a step, against which a saving is measured."""
        return median(map(training_seconds, self.baseline or self.plain))


def training_seconds(step: Seconds) -> float:
    return sum(step.values()) - step["evaluation"]


def weights_of(*optimizers: Optimizer) -> list[torch.Tensor]:
    return [w for each in optimizers for group in each.param_groups for w in group["params"]]
