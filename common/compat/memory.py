from ..measure.memory import RUNTIME_BYTES, estimate_bytes, gigabytes, peak_bytes, total_bytes
from ..support.allocator import reuse_freed_memory
