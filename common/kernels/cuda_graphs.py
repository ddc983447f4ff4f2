"""Record a pass's kernels once, as a CUDA graph, and from then on start them all with one call.

A GPU finishes a small model's kernels sooner than Python can launch the next ones, and so it
mostly waits. A replay runs no Python, which is also why it cannot follow a change to the model.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..edits.stock import why_edited, wiring
from ..precision import Precision
from ..support.errors import first_line


class CudaGraphs:
    """Call it as you would `model(inputs, targets)`. What it cannot replay, it runs as usual."""

    def __init__(self, model: Any, precision: Precision) -> None:
        self.model, self.precision = model, precision
        self.failure = ""  # why there is no recording, if there is none
        self._replay: Callable | None = None
        self._recorded_for: list = []
        self._awaits_backward = False
        self._parameters, self._layers = list(model.parameters()), list(model.modules())

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        # A replay writes over the activations and the gradients of the one before it.
        in_use = self._awaits_backward or any(p.grad is not None for p in self._parameters)
        if in_use or self.failure or not torch.is_grad_enabled():
            return self.model(inputs, targets)
        if self._replay is None:
            self._record(inputs, targets)
        if self._replay is None or self._conditions(inputs) != self._recorded_for:
            return self.model(inputs, targets)
        loss = self._replay(inputs, targets)
        self._awaits_backward = True
        loss.register_hook(lambda _: setattr(self, "_awaits_backward", False))
        return loss.clone()

    def _conditions(self, inputs: Tensor) -> list:
        """What a training loop might change between two steps, and a recording would ignore."""
        modes = [(layer.training, vars(layer).get("p")) for layer in self._layers]
        frozen = [not p.requires_grad for p in self._parameters]
        return [inputs.shape, wiring(self.model), modes, frozen]

    def _record(self, inputs: Tensor, targets: Tensor) -> None:
        device = inputs.device
        if why_edited(getattr(self.model, "_orig_mod", self.model)):
            self.failure = "the model is edited, and a replay would not run your Python code again"
            return
        gpu = torch.get_device_module(device)
        try:
            # Recording happens on a stream of its own, which torch would warn about.
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
            with gpu.stream(gpu.current_stream()), torch.autocast(device.type, enabled=False):
                self._replay = gpu.make_graphed_callables(
                    _UnderAutocast(self.model, self.precision), (inputs.clone(), targets.clone())
                )
            self._recorded_for = self._conditions(inputs)
        except Exception as error:  # each back end has its own kinds
            self.failure = f"recording a pass failed ({first_line(error)})"
            # That leaves the random generator waiting for a recording to end. So end a trivial one.
            with suppress(Exception), gpu.graph(gpu.CUDAGraph()):
                inputs.clone()


class _UnderAutocast(nn.Module):
    def __init__(self, model: nn.Module, precision: Precision) -> None:
        super().__init__()
        self.model, self.dtype = model, precision.dtype

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        # Without autocast's cache, so that each replay casts the weights as they are by then.
        reduced = self.dtype != torch.float32
        with torch.autocast(inputs.device.type, self.dtype if reduced else None, reduced, False):
            return self.model(inputs, targets)
