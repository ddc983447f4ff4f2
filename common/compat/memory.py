from ..measure.memory import RUNTIME_BYTES, estimate_bytes, gigabytes, peak_bytes, total_bytes
from ..support.allocator import reuse_freed_memory

__all__ = [
    "RUNTIME_BYTES",
    "estimate_bytes",
    "gigabytes",
    "peak_bytes",
    "reuse_freed_memory",
    "total_bytes",
]
