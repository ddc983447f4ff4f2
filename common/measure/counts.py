"""Count a step's FLOPs, bytes moved and kernels, operator by operator. No noise touches these.

- A kernel is one of torch's operators that reads or writes a tensor's values. Views are not.
- It moves each input once and each output once, as if no cache kept anything between kernels.
- FLOPs are those of matmuls, attention and convolutions. Other arithmetic waits for memory anyway.
- torch.compile writes kernels of its own, which we cannot see. It leaves the matmuls, attention and
  the optimizer as they are, so those alone are the least that a compiled step can have.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .audit import multiplied

NO_WORK = ("_unsafe_view", "_local_scalar_dense", "is_pinned", "record_stream", "resize_", "set_")
# These overwrite their first tensor.
FIRST_IS_NOT_READ = ("copy_", "fill_", "zero_", "bernoulli_", "random_", "uniform_", "normal_")
# These touch only a few entries of a large tensor, as many as their result or their source has.
PICKS = ("embedding", "gather", "index", "index_select")
PUTS = ("scatter_", "scatter_add_", "index_add_", "index_put_")
COMPILED_NOTE = (
    "+ At least so many: of a compiled step, only matmuls, attention and fused AdamW are counted."
)


@dataclass(frozen=True)
class Kernel:
    name: str
    flops: int
    bytes_moved: int
    dtype: torch.dtype  # That of its first tensor, which for a matmul decides the speed.


class StepCounter(TorchDispatchMode):
    """Lists the kernels that run on one kind of device while it is entered."""

    def __init__(self, device_type: str = "cpu") -> None:
        super().__init__()
        self.device_type = device_type
        self.kernels: list[Kernel] = []

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        tensors = tensors_in((args, kwargs, result))
        on_device = any(tensor.device.type == self.device_type for tensor in tensors)
        if on_device and (kernel := as_kernel(operator, args, kwargs or {}, result)):
            self.kernels.append(kernel)
        return result


def as_kernel(operator: Any, args: tuple, kwargs: dict, result: Any) -> Kernel | None:
    """What one call of an operator cost, or None if it touched no values."""
    name, schema = operator.overloadpacket.__name__, operator._schema
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    if is_view or "empty" in name or name in NO_WORK or operator.namespace == "prim":
        return None
    given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
    if not (tensors := tensors_in((given, result))):
        return None
    moved = _bytes_moved(name, schema, given, result)
    return Kernel(name, _flops(name, given, result), moved, tensors[0].dtype)


def left_by_a_perfect_compiler(kernels: list[Kernel]) -> list[Kernel]:
    return [k for k in kernels if k.flops or k.name.startswith("_fused_adam")]


def totals(kernels: list[Kernel], as_if_compiled: bool = False) -> dict:
    kernels = left_by_a_perfect_compiler(kernels) if as_if_compiled else kernels
    return {
        "flops": sum(kernel.flops for kernel in kernels),
        "bytes_moved": sum(kernel.bytes_moved for kernel in kernels),
        "kernels": len(kernels),
        "counts_are_exact": not as_if_compiled,
    }


def count_cells(counts: dict) -> tuple[str, ...]:
    """For a table: GFLOPs, gigabytes moved and kernels."""
    more = "" if counts["counts_are_exact"] else "+"
    flops, moved, kernels = counts["flops"] / 1e9, counts["bytes_moved"] / 1e9, counts["kernels"]
    return f"{flops:,.2f}", f"{moved:,.3f}{more}", f"{kernels:,}{more}"


def _flops(name: str, given: dict, result: Any) -> int:
    if name.startswith("_scaled_dot_product"):
        *heads, n, head_dim = given["query"].shape
        scores = n * (n + 1) // 2 if given.get("is_causal") else n * given["key"].shape[-2]
        matmuls = 5 if "backward" in name else 2  # Backward makes the scores again.
        return 2 * matmuls * math.prod(heads) * scores * head_dim
    if name in ("convolution", "convolution_backward"):
        output = given.get("grad_output", result)
        positions = (given["input"] if given["transposed"] else output).numel()
        passes = sum(given["output_mask"][:2]) if "backward" in name else 1
        return 2 * passes * positions * math.prod(given["weight"].shape[1:])
    return work[1] if (work := multiplied(name, list(given.values()), result)) else 0


def _bytes_moved(name: str, schema: Any, given: dict, result: Any) -> int:
    rest = [*given.values()][1:]
    if name in PICKS:
        return _size(rest) + 2 * _size(result)
    if name in PUTS:
        return _size(rest) + 2 * _size(tensors_in(rest)[-1])
    if name.startswith("nll_loss"):  # It looks at one log-probability for each target.
        picked = given["target"].numel() * given["self"].element_size()
        return _size(given["target"]) + _size(result) + picked * ("forward" in name)
    changed = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if name.startswith("_fused_adam"):  # It would write the gradients only to unscale them.
        changed.remove("grads")
    read = [given.get(a.name) for a in schema.arguments if not a.is_out]
    takes_a_shape = name.endswith("_like") or name.startswith("new_")
    if takes_a_shape or name in FIRST_IS_NOT_READ or ("addmm" in name and given.get("beta") == 0):
        read = rest
    return _size(read) + _size([given.get(key) for key in changed] or result)


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _size(values: Any) -> int:
    """In bytes. A tensor given twice is read once, and so is a number that `expand` repeats."""
    return sum(
        t.element_size() * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in {id(t): t for t in tensors_in(values) if t.numel()}.values()
    )
