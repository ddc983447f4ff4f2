"""Keep freed memory for the next step, as torch does on a GPU anyway."""

import ctypes
import mmap
import platform
import sys

import psutil


def has_glibc() -> bool:
    # Off Linux, libc_ver would read through the whole of Python's executable to find nothing.
    return sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to Linux, which zeroes them anew, page by page, every step.

    This changes the whole process, for good.
    """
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


def return_freed_memory() -> None:
    """The opposite, for when memory matters more than speed: every tensor of 1 MB or more goes
    back to Linux as it is freed, and leaves no hole in the heap. It too lasts for good."""
    m_mmap_threshold = -3
    if has_glibc():
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**20)
