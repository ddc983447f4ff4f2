"""Keep freed memory for the next step, as torch does on a GPU anyway."""

import ctypes
import mmap
import os
import platform
import sys

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -3, -4, -8


def has_glibc() -> bool:
    # Off Linux, libc_ver would read through the whole of Python's executable to find nothing.
    return sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def keep_freed_memory(on: bool) -> None:
    """glibc hands large blocks back to Linux, which zeroes them anew, page by page, every step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0 if on else 65536)  # take every block from the heap,
    libc.mallopt(M_TRIM_THRESHOLD, -1 if on else 2**26)  # and never shrink the heap
    libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # for off: what glibc reaches by itself in a long run


def reuse_freed_memory() -> None:
    """Keep it, and make the most of the heap. This changes the whole process, for good."""
    keep_freed_memory(True)
    libc = ctypes.CDLL(None)
    libc.mallopt(M_ARENA_MAX, 1)  # share the heap between the threads,
    libc.mallopt(M_MXFAST, 0)  # and let freed neighbours merge at once
    # Stretch the heap and ask for 2 MB pages in it. A page costs nothing until it is touched.
    size, madv_hugepage = ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 4), 14
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size, madv_hugepage)
        libc.free(ctypes.c_void_p(address))


def return_freed_memory() -> None:
    """The opposite, for when memory matters more than speed: every tensor of 1 MB or more goes
    back to Linux as it is freed, and leaves no hole in the heap. It too lasts for good."""
    if has_glibc():
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)
