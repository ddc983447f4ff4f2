"""Record a pass's kernels once, as a CUDA graph, and from then on start them all with one call.

A GPU finishes a small model's kernels sooner than Python can launch the next ones, and so it
mostly waits. A replay runs no Python, which is also why it cannot follow a change to the model.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..edits.stock import HOOKS, why_edited
from ..instructions import MOST_LENGTHS
from ..precision import Precision
from ..support.errors import first_line


class CudaGraphs:
    """Call it as you would `model(inputs, targets)`. Each shape of input gets a recording. What it
    cannot replay, it runs as usual, and says so once."""

    def __init__(self, model: Any, precision: Precision) -> None:
        self.model, self.precision = model, precision
        self.failure = ""  # why there is no recording, if there is none
        self._replays: dict[torch.Size, Callable] = {}
        self._pool: Any = None  # the recordings take turns, so they share their memory
        self._recorded_for: list = []
        self._awaits_backward, self._said = False, set[str]()
        self._parameters = list(model.parameters())

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        if self.failure or not torch.is_grad_enabled():
            return self.model(inputs, targets)
        reason = self._why_no_replay(inputs.shape)
        if not reason and inputs.shape not in self._replays:
            self.failure = self._record(inputs, targets)
            reason = self.failure if self._replays else ""  # the warm-up reports the first
        if reason and reason not in self._said:
            self._said.add(reason)
            print(f"Note: this pass runs without its CUDA graph, as {reason}.", file=sys.stderr)
        if reason or self.failure:
            return self.model(inputs, targets)
        loss = self._replays[inputs.shape](inputs, targets)
        self._awaits_backward = True
        loss.register_hook(lambda _: setattr(self, "_awaits_backward", False))
        return loss.clone()

    def _why_no_replay(self, shape: torch.Size) -> str:
        if self._awaits_backward or any(p.grad is not None for p in self._parameters):
            return "a replay would overwrite the activations or gradients of the pass before it"
        if self._replays and self._conditions() != self._recorded_for:
            return "the model has changed since it was recorded"
        if shape not in self._replays and len(self._replays) == MOST_LENGTHS:
            return f"the batches come in more than {MOST_LENGTHS} shapes"
        return ""

    def _conditions(self) -> list:
        """What a training loop might change between two steps, and a recording would ignore."""
        found: list = [p.requires_grad for p in self._parameters]
        for layer in self.model.modules():
            found += [layer, layer.training, vars(layer).get("p")]
            found += [key for kind in HOOKS for key in vars(layer)[kind]]
        return found

    def _record(self, inputs: Tensor, targets: Tensor) -> str:
        """Returns why it failed, if it did."""
        if why_edited(getattr(self.model, "_orig_mod", self.model)):
            return "the model is edited, and a replay would not run your Python code again"
        gpu = torch.get_device_module(inputs.device)
        try:
            # Recording happens on a stream of its own, which torch would warn about.
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
            self._pool = self._pool or gpu.graph_pool_handle()
            module = _UnderAutocast(self.model, self.precision)
            with (
                gpu.stream(gpu.current_stream()),
                torch.autocast(inputs.device.type, enabled=False),
                torch.random.fork_rng([inputs.device] if inputs.is_cuda else []),  # for dropout
            ):
                self._replays[inputs.shape] = gpu.make_graphed_callables(
                    module, (inputs.clone(), targets.clone()), num_warmup_iters=1, pool=self._pool
                )
        except Exception as error:  # each back end has its own kinds
            # That leaves the random generator waiting for a recording to end. So end a trivial one.
            with suppress(Exception), gpu.graph(gpu.CUDAGraph()):
                inputs.clone()
            return f"recording a pass failed ({first_line(error)})"
        self._recorded_for = self._conditions()
        return ""


class _UnderAutocast(nn.Module):
    def __init__(self, model: nn.Module, precision: Precision) -> None:
        super().__init__()
        self.model, self.dtype = model, precision.dtype

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        # Without autocast's cache, so that each replay casts the weights as they are by then.
        reduced = self.dtype != torch.float32
        with torch.autocast(inputs.device.type, self.dtype if reduced else None, reduced, False):
            return self.model(inputs, targets)
