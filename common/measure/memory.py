"""How much memory a run needs, how much there is, and how much it took."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from ..config import ModelConfig, Speedups
from .tensor_bytes import Step, peak_tensor_bytes

RUNTIME_BYTES = 450e6  # torch itself, or a GPU's context and workspaces


def estimate_bytes(
    model: ModelConfig,
    speedups: Speedups,
    context_length: int,
    sequences: int,
    dtype: torch.dtype = torch.float32,
    device_type: str = "cuda",
    **others: int,
) -> int:
    """The peak of one training process. `others` are the remaining fields of a Step."""
    step = Step(model, speedups, context_length, sequences, dtype.itemsize, device_type, **others)
    return int(RUNTIME_BYTES + peak_tensor_bytes(replace(step, fp16=dtype == torch.float16)))


def total_bytes(device: torch.device, ranks_on_machine: int = 1) -> int:
    """Installed memory, not free memory: the same command must always make the same choices."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's share
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_bytes()))
    return total // ranks_on_machine


def peak_bytes(device: torch.device) -> tuple[int, str]:
    """The figure, and what it is a figure of."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory(), "held by Metal at the end; it reports no peak"
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device), "tensors on the GPU"
    if sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    elif sys.platform == "linux":  # getrusage would include the peak of the parent process
        peak = 1024 * int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0])
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak, "resident memory of the process"


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"
