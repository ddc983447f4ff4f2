"""Record every operator of a step: its line, shapes, dtype, time and memory, and what fed it."""

import os
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ..measure.counts import as_kernel, tensors_in
from ..measure.timing import now
from ..precision import DTYPE_NAMES, Hardware, PrecisionError, detect_hardware
from .steps import BETWEEN, Step, Steps, weights_of
from .watching import HALF, Place, Settings, Stack, current_stack, frames, intercept

READS_A_VALUE = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2")
HOLDERS = {"backward": "gradients", "optimizer": "the optimizer"}  # of what each phase makes


@dataclass(eq=False, repr=False)
class Operator:
    name: str
    step: Step
    phase: str
    stack: Stack
    seconds: float
    input_shapes: list[torch.Size]
    shape: torch.Size  # of its first result
    dtype: torch.dtype  # of that result, or of a matmul's inputs
    parents: list["Operator"] = field(default_factory=list)  # those that wrote its inputs
    waits: bool = False
    flops: int = 0
    bytes_moved: int = 0  # 0 for a view
    node: int | None = None  # autograd's number for it, if autograd was recording
    numbers: tuple[float, ...] = ()  # if its result is one number: the terms, and then the result

    @property
    def place(self) -> Place:
        return self.stack.innermost()


class Trace(TorchDispatchMode):
    """Sits below autocast, so it sees tensors as the kernels do."""

    supports_higher_order_operators = True

    def __init__(self, steps: Steps, settings: Settings) -> None:
        super().__init__()
        self.steps, self.settings, self.device = steps, settings, steps.device
        try:
            self.hardware = detect_hardware(self.device)
        except PrecisionError:  # we cannot tell what an unknown device emulates, so accuse nothing
            self.hardware = Hardware(self.device.type, str(self.device), bf16=True, fp16=True)
        self.history: list[Operator] = []
        self.model: Any = None  # the outermost module of the largest matmul
        self.underflows: list[float] = []  # the shares that became zero, in fp16's backward pass
        self.peak: Counter[str | Place] = Counter()  # bytes, by what holds them
        self._live, self._most_flops, self._process = self.peak.copy(), 0, os.getpid()
        self._writers: WeakKeyDictionary[Any, Operator | None] = WeakKeyDictionary()  # by storage
        self._nodes_run: set[int] = set()
        self._hold("weights", weights := weights_of(*steps.optimizers))
        self._hold("gradients", [weight.grad for weight in weights])
        self._hold("the optimizer", [list(each.state.values()) for each in steps.optimizers])
        self.sum_up()  # in case the script hangs before the trace ends

    def __torch_dispatch__(self, func: Any, _: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, steps, phase = kwargs or {}, self.steps, self.steps.phase
        inputs = tensors_in((args, kwargs))
        is_ordinary = hasattr(func, "overloadpacket") and all(map(is_dense, inputs))
        is_scripts = phase != "doctor" and os.getpid() == self._process  # not a loader's worker
        if not (is_ordinary and is_scripts) or steps.is_recording_a_graph:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        can_read = not any(hasattr(tensor, "to_local") for tensor in inputs)  # not FSDP's shards
        terms = terms_of(name, args, kwargs) if can_read and phase == BETWEEN else ()
        start = now(self.device)
        result = func(*args, **kwargs)
        seconds, outputs = now(self.device) - start, tensors_in(result)
        if not (outputs or inputs) or not all(map(is_dense, outputs)):
            return result
        first, shapes = (outputs or inputs)[0], [tensor.shape for tensor in inputs]
        stack = current_stack() if phase == BETWEEN else steps.stack
        op = Operator(name, steps.current, phase, stack, seconds, shapes, first.shape, first.dtype)
        op.parents = [p for tensor in inputs if (p := self._writers.get(tensor.untyped_storage()))]
        op.waits = makes_python_wait(name, args, kwargs, inputs + outputs)
        if not func.is_view:
            self._hold(HOLDERS.get(phase, op.place), outputs)
        if kernel := as_kernel(func, args, kwargs, result):
            op.flops, op.bytes_moved = kernel.flops, kernel.bytes_moved
            op.dtype = kernel.dtype if kernel.flops else op.dtype
            if can_read and first.numel() == 1 and (terms or phase == "backward"):
                op.numbers = (*terms, first.item())
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if kernel or storage not in self._writers:  # a batch may be a view of an older tensor
                self._writers[storage] = op
        if phase == BETWEEN:
            self._note_forward(op, inputs)
        elif phase == "backward" and (node := torch._C._current_autograd_node()):
            self._nodes_run.add(node._sequence_nr())
            can_repeat = kernel and not func._schema.is_mutable and len(self.underflows) < 20
            if can_repeat and first.dtype == torch.half:
                self.underflows.append(share_of_underflows(func, args, kwargs, first))
        self.history.append(op)
        return result

    def _note_forward(self, op: Operator, inputs: list[Tensor]) -> None:
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if in_function:  # autograd records a custom function as one node, and it is fused already
            op.stack = op.stack._replace(by_hand=False)
        if is_recorded or in_function:
            op.node = torch._C._autograd._get_sequence_nr() - 1
            if op.flops > self._most_flops and op.stack.module_depth:
                call = next(frame for frame in frames() if frame.f_code.co_name == "_call_impl")
                self.model, self._most_flops = call.f_locals["self"], op.flops

    def _hold(self, holder: str | Place, tensors: Any) -> None:
        for tensor in filter(is_dense, tensors_in(tensors)):
            if (storage := tensor.untyped_storage()) not in self._writers:
                size = storage.nbytes() if tensor.device == self.device else 0
                self._writers[storage], self._live[holder] = None, self._live[holder] + size
                finalize(storage, self._live.subtract, {holder: size})
        if self._live.total() > self.peak.total():
            self.peak = self._live.copy()

    def sum_up(self) -> None:
        """Forward is what backward went through. What fed it from outside the model is data."""
        for op in self.history:
            if op.phase == BETWEEN and op.node in self._nodes_run:
                op.phase = "forward"
        for op in reversed(self.history):
            for parent in op.parents if op.phase in ("forward", "data") else ():
                if parent.phase == BETWEEN:
                    is_model = parent.stack.module_depth or parent.flops
                    parent.phase = "forward" if is_model else "data"
            if op.phase == BETWEEN and op.flops:
                op.phase = "evaluation"
        # The operators of the last whole step, without its evaluation.
        last = (op for op in self.history if op.step is self.steps.last)
        self.operators = [op for op in last if op.phase != "evaluation"]
        self.forward = [op for op in self.operators if op.phase == "forward" and op.bytes_moved]
        self.is_compiled = any(op.stack.compiled_depth for op in self.forward)
        self.tf32_is_on = torch.backends.cuda.matmul.fp32_precision == "tf32"  # others may raise

    def is_native(self, dtype: torch.dtype) -> bool:
        return getattr(self.hardware, DTYPE_NAMES.get(dtype, ""), True)

    def matmuls(self, *dtypes: torch.dtype) -> list[Operator]:
        """With attention and convolutions. The largest of the forward pass comes first."""
        found = [op for op in self.operators if op.flops and (not dtypes or op.dtype in dtypes)]
        return sorted(found, key=lambda op: (op.phase != "forward", -op.flops))

    def share_of_flops(self, operators: list[Operator]) -> float:
        return sum(op.flops for op in operators) / max(sum(op.flops for op in self.operators), 1)


def leave_uncompiled(undo: ExitStack) -> None:
    """Compiled code would hide its operators, and might use up the time before the first step."""

    def guard(usual: Any, *keys: Any) -> Any:  # it would undo a trace begun in a compiled update
        return nullcontext() if frames()[-3].f_code.co_name == "compile_wrapper" else usual(*keys)

    intercept(undo, guard, "torch._C._ForceDispatchKeyGuard")
    undo.enter_context(torch.compiler.set_stance("force_eager"))


def is_dense(tensor: Tensor) -> bool:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or is_wrapped)


def share_of_underflows(func: Any, args: tuple, kwargs: dict, result: Tensor) -> float:
    """Runs an fp16 operator again in fp32, to see which of its zeros are false."""
    with suppress(RuntimeError):  # some kernels exist only for 16 bits
        exact = tensors_in(func(*tree_map(widened, args), **tree_map(widened, kwargs)))[0]
        return int(((exact != 0) & (result == 0)).sum()) / max(int(exact.count_nonzero()), 1)
    return 0.0


def widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in HALF:
        return value.float()
    return torch.float32 if value is torch.half else value


def terms_of(name: str, args: tuple, kwargs: dict) -> tuple[float, ...]:
    """For an addition of single numbers, its two terms. For a count in 16 bits, the true count."""
    if name in ("add", "add_") and all(tensor.numel() == 1 for tensor in tensors_in(args)):
        left, right = (a.item() if isinstance(a, Tensor) else a for a in args[:2])
        return left, right * kwargs.get("alpha", 1)
    if name in ("sum", "_to_copy") and (kwargs.get("dtype") or args[0].dtype) in HALF:
        values = args[0]
        if name == "sum" and len(args) == 1 and bool(((values == 0) | (values == 1)).all()):
            return (int(values.count_nonzero()),)
        if values.numel() == 1 and not values.is_floating_point():
            return (int(values),)
    return ()


def makes_python_wait(name: str, args: tuple, kwargs: dict, tensors: list[Tensor]) -> bool:
    on_host = {tensor.is_cpu for tensor in tensors}
    if name in ("_to_copy", "copy_"):
        return len(on_host) == 2 and not (kwargs.get("non_blocking") or True in args[2:])
    picks_by_mask = name == "index" and any(t.dtype == torch.bool for t in tensors[1:-1])
    return False in on_host and (name in READS_A_VALUE or picks_by_mask)
