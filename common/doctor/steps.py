"""Find the steps of a loop that we did not write, and say what their time was spent on.

torch tells us when backward and the optimizer start and end. Nothing tells us what the script does
in between, so its stack is sampled a few dozen times a step.
"""

import os
import signal
import threading
import time
from _thread import interrupt_main
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from statistics import fmean, median
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_update
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_update

from ..measure.ratio import Ratio, paired_ratio
from ..measure.timing import now
from .watching import Place, Stack, current_stack, intercept

PHASES = ("data", "forward", "backward", "optimizer", "evaluation", "other")
BETWEEN = "between"  # the phase that is neither backward nor the optimizer
SAMPLE_SIGNAL = getattr(signal, "SIGBREAK" if os.name == "nt" else "SIGPROF")  # never really sent
Seconds = dict[str, float]  # by phase


class Step:
    def __init__(self) -> None:
        self.seconds: Seconds = defaultdict(float)
        self.samples: list[tuple[Stack, float]] = []  # and the seconds that each stands for


class Steps:
    """A step lasts from one update by the first optimizer to its next.

    So it holds all the micro-batches, and one update by each of the other optimizers.
    """

    def __init__(self, undo: ExitStack, after_step: Callable[[], None]) -> None:
        self.after_step, self.device, self.count = after_step, torch.device("cpu"), 0
        self.optimizers: list[Optimizer] = []
        self.last, self.current, self.last_seconds = Step(), Step(), 0.0
        self.phase, self.stack = BETWEEN, Stack()  # and the call that began the phase
        self._mark, self._sampled, self._depth = time.perf_counter(), 0.0, 0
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

    def _enter(self, phase: str, unfinished: str = "") -> None:
        """Work that is still in a GPU's queue is booked to the phase `unfinished`."""
        ended, self.phase, launched = self.phase, "doctor", time.perf_counter()
        self.current.seconds[ended] += launched - self._mark
        self._mark = launched if self.is_recording_a_graph else now(self.device)
        self.current.seconds[unfinished or ended] += self._mark - launched
        if phase != BETWEEN:
            self.stack = current_stack()
        self.phase = phase

    def _backward(self, backward: Callable, *args: Any, **kwargs: Any) -> Any:
        if self.phase != BETWEEN:
            return backward(*args, **kwargs)
        self._enter("backward", unfinished="forward")
        try:
            return backward(*args, **kwargs)
        finally:
            self._enter(BETWEEN)

    def _before_update(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> Any:
        self._depth += 1  # one optimizer may call another
        if self.phase != BETWEEN:
            return None
        self._enter("optimizer", unfinished="other")
        closure: Any = kwargs.get("closure") or next(iter(args[1:]), None)

        def timed_closure() -> Any:  # L-BFGS and Lightning run forward and backward in here
            self._enter(BETWEEN)
            loss = closure()
            self._enter("optimizer", unfinished="other")
            return loss

        return (args[:1], kwargs | {"closure": timed_closure}) if callable(closure) else None

    def _after_update(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        self._depth -= 1
        if self._depth or self.phase != "optimizer":
            return
        self._enter(BETWEEN)
        self._updated.append(optimizer)
        # If the first one falls silent, it was only a trial, or an earlier stage of training.
        if not self.optimizers or self._updated.count(optimizer) > (2 if self.count < 2 else 11):
            self.optimizers, self._updated, self.count = [optimizer], [], 0
            self.device = weights_of(optimizer)[0].device
        if optimizer is self.optimizers[0] and not self.is_recording_a_graph:
            self.optimizers = list(dict.fromkeys([optimizer, *self._updated]))
            self.phase, self.last, self._updated = "doctor", self.current, []
            self.count, self.last_seconds = self.count + 1, sum(self.last.seconds.values())
            try:
                self.after_step()
            finally:
                self.current, self._mark, self.phase = Step(), now(self.device), BETWEEN

    def _scaled_update(self, step: Callable, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """After an overflow the scaler leaves out the update. Two passes must not count as one."""
        before = self.current, len(self._updated)
        result = step(scaler, *args, **kwargs)
        if before == (self.current, len(self._updated)):
            self.current, self._mark = Step(), time.perf_counter()
        return result

    def _ask_for_samples(self, stopped: threading.Event) -> None:
        """Reading the stack of another thread can crash Python, so that thread reads its own."""
        while not stopped.wait(min(max(self.last_seconds / 50, 0.001), 0.05)):
            if self.phase == BETWEEN and self.count:
                interrupt_main(SAMPLE_SIGNAL)

    def _sample(self, *signal_arguments: Any) -> None:
        """Runs as soon as the script's current call returns, and so still on that call's line."""
        if self.phase == BETWEEN:
            since, self._sampled = max(self._sampled, self._mark), time.perf_counter()
            self.current.samples.append((current_stack(), self._sampled - since))


class Timings:
    """Gives each sample a phase, from what the trace saw below each line of the loop.

    If a line only ever makes a batch, any time below it is for data, even if it was spent asleep.
    """

    def __init__(self) -> None:
        self.every: list[Seconds] = []  # of each step that was timed
        self.by_remedy: dict[str, list[Seconds]] = defaultdict(list)  # by the one that was on
        self.plain = self.baseline = self.by_remedy[""]  # the baseline may have the allocator's on
        self.samples: dict[str, list[Place]] = defaultdict(list)  # their lines, by phase
        self._below: dict[tuple[Place, ...], set[str]] = defaultdict(set)  # phases, by call path
        self._forward_lines: set[Place] = set()

    def learn(self, phase: str, stack: Stack) -> None:
        for depth in range(1, len(stack.places) + 1):
            self._below[stack.places[:depth]].add(phase)
        if phase == "forward":
            self._forward_lines.add(stack.innermost())

    def add(self, step: Step, remedy: str = "") -> None:
        for stack, _ in step.samples:  # the model, on a path that does not train, is evaluated
            is_in_model = stack.module_depth or stack.compiled_depth
            runs_model = is_in_model or stack.innermost() in self._forward_lines
            if runs_model and self._locate(stack)[0] == "other":
                self.learn("evaluation", stack)
        seconds = {phase: step.seconds[phase] for phase in PHASES}
        sampled = sum(weight for _, weight in step.samples)
        for stack, weight in step.samples:
            phase, line = self._locate(stack)
            seconds[phase] += step.seconds[BETWEEN] * weight / sampled
            self.samples[phase].append(line)
        if not sampled:  # over in less than a millisecond
            seconds["forward"] += step.seconds[BETWEEN]
        self.every.append(seconds)
        (self.by_remedy[remedy] if remedy else self.baseline).append(seconds)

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

    def gain(self, remedy: str, off: list[Seconds]) -> Ratio:
        """Of the latest steps with that remedy, in pairs with these."""
        steps = off + self.by_remedy[remedy][-len(off) :]
        seconds = [training_seconds(step) for step in steps]
        if remedy == "unfused_optimizer":  # the rest of the step would add only noise
            rest = median(training_seconds(step) - step["optimizer"] for step in steps)
            seconds = [rest + step["optimizer"] for step in steps]
        return paired_ratio(seconds[: len(off)], seconds[len(off) :])


def training_seconds(step: Seconds) -> float:
    return sum(step.values()) - step["evaluation"]


def weights_of(*optimizers: Optimizer) -> list[torch.Tensor]:
    return [w for each in optimizers for group in each.param_groups for w in group["params"]]
