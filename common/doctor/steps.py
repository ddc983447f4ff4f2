"""Find the steps of a loop that we did not write, and time them.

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
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..measure.timing import now
from .patches import intercept
from .places import Stack, current_stack

BETWEEN = "between"  # the phase that is neither backward nor the optimizer
SAMPLE_SIGNAL = getattr(signal, "SIGBREAK" if os.name == "nt" else "SIGPROF")  # never really sent


@dataclass(eq=False)
class Step:
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by phase
    samples: list[tuple[Stack, float]] = field(default_factory=list)  # and the seconds of each

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


class Steps:
    """A step lasts from one update by the first optimizer to its next.

    So it holds all the micro-batches, and one update by each of the other optimizers.
    """

    def __init__(self, undo: ExitStack, after_step: Callable[[], None]) -> None:
        self.after_step = after_step
        self.optimizers: list[Optimizer] = []
        self.device = torch.device("cpu")
        self.count = 0
        self.last, self.current = Step(), Step()
        self.phase, self.stack = BETWEEN, Stack()  # and the call that began the phase
        self._mark, self._sampled, self._depth = time.perf_counter(), 0.0, 0
        self._updated: list[Optimizer] = []  # in this step
        uncompiled, stopped = torch.compiler.disable, threading.Event()
        undo.enter_context(register_optimizer_step_pre_hook(uncompiled(self._before_update)))
        undo.enter_context(register_optimizer_step_post_hook(uncompiled(self._after_update)))
        backward = uncompiled(self._backward)
        undo.enter_context(intercept(torch.autograd, "_engine_run_backward", backward))
        undo.enter_context(intercept(torch.amp.GradScaler, "step", self._scaled_update))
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
        ended, self.phase = self.phase, "doctor"
        self._book(ended, time.perf_counter())
        if not self.is_recording_a_graph:
            self._book(unfinished or ended, now(self.device))
        if phase != BETWEEN:
            self.stack = current_stack()
        self.phase = phase

    def _book(self, phase: str, moment: float) -> None:
        self.current.seconds[phase] += moment - self._mark
        self._mark = moment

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
        closure = kwargs.get("closure") or next(iter(args[1:]), None)

        def timed_closure() -> Any:  # L-BFGS and Lightning run forward and backward in here
            self._enter(BETWEEN)
            loss = closure()  # type: ignore[misc]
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
            self.count += 1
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
        while not stopped.wait(min(max(self.last.total / 50, 0.001), 0.05)):
            if self.phase == BETWEEN and self.count:
                interrupt_main(SAMPLE_SIGNAL)

    def _sample(self, *signal_arguments: Any) -> None:
        """Runs as soon as the script's current call returns, and so still on that call's line."""
        if self.phase == BETWEEN:
            since, self._sampled = max(self._sampled, self._mark), time.perf_counter()
            self.current.samples.append((current_stack(), self._sampled - since))


def weights_of(*optimizers: Optimizer) -> list[torch.Tensor]:
    return [w for each in optimizers for group in each.param_groups for w in group["params"]]
