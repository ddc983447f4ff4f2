"""How much memory a run needs, how much there is, and how much it took."""

import ctypes
import mmap
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ..config import ModelConfig, Speedups
from ..loss import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from .flops import count_parameters

RUNTIME_BYTES = 500e6  # torch itself, or a GPU's context and workspaces


def estimate_bytes(
    model: ModelConfig,
    speedups: Speedups,
    context_length: int,
    sequences: int,
    dtype: torch.dtype,
    device_type: str,
) -> int:
    """The peak of one training process. docs/memory.md compares this with measurements."""
    tokens, width, size = sequences * context_length, model.emb_dim, dtype.itemsize
    parameters = count_parameters(model)
    state = 16 * parameters  # fp32 weights, gradients and AdamW's two averages
    # Kept for backward in each block: two fp32 shortcuts, and 14 widths in the compute dtype.
    widths = (14 if speedups.native_layers else 34) - (4 if speedups.recompute_gelu else 0)
    block = tokens * width * (8 + widths * size)
    if not speedups.fused_attention or (model.drop_rate and device_type != "cuda"):
        block += tokens * model.n_heads * context_length * (9 if model.drop_rate else 4)
    if speedups.activation_checkpointing:
        activations = block + model.n_layers * tokens * width * 4
    else:
        activations = block * model.n_layers + (2 * parameters if size == 2 else 0)
    if speedups.chunked_loss:
        rows = min(tokens, CPU_CHUNK_TOKENS if device_type == "cpu" else GPU_CHUNK_TOKENS)
        logits = model.vocab_size * (rows * (4 if device_type == "cpu" else 6) + 4 * width)
    else:
        logits = model.vocab_size * tokens * (2 * size if speedups.compile else 12)
    return int(RUNTIME_BYTES + state + activations + logits)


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


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to Linux, which zeroes them anew, page by page, every step."""
    m_mxfast, m_trim_threshold, m_mmap_max, m_arena_max, madv_hugepage = 1, -1, -4, -8, 14
    libc = ctypes.CDLL(None)
    libc.mallopt(m_mmap_max, 0)  # take every block from the heap,
    libc.mallopt(m_trim_threshold, -1)  # never shrink the heap,
    libc.mallopt(m_arena_max, 1)  # share it between the threads,
    libc.mallopt(m_mxfast, 0)  # and let freed neighbours merge at once
    # Stretch the heap and ask for 2 MB pages in it. A page costs nothing until it is touched.
    size = ctypes.c_size_t(psutil.virtual_memory().total // 4)
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size, madv_hugepage)
        libc.free(ctypes.c_void_p(address))


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"
