"""Keeps the memory of a CPU's temporary tensors in the process between updates."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
MAX_RETAINED_BYTES, MAX_HEAP_ALLOCATION_BYTES = 256 << 20, 32 << 20


@cache
def retain_freed_memory() -> None:
    """By default glibc returns it to the kernel, and page faults take up to a quarter of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MAX_HEAP_ALLOCATION_BYTES)
        mallopt(M_TRIM_THRESHOLD, MAX_RETAINED_BYTES)
