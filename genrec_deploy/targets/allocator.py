"""Makes glibc's allocator keep the memory that a compiled model frees between calls."""

import ctypes
import os
import platform

# The parameters of mallopt(3).
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

MAX_RETAINED_BYTES = 512 << 20
MAX_HEAP_ALLOCATION_BYTES = 32 << 20  # the largest that glibc accepts; a larger allocation is mapped separately
USER_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


def retain_freed_memory() -> None:
    """Keep up to `MAX_RETAINED_BYTES` of freed heap memory, for the whole process, unless the user has tuned glibc.

    By default, glibc returns a call's activations to the system, and the next call then spends a fifth of its time on
    page faults.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name in os.environ for name in USER_SETTINGS):
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_HEAP_ALLOCATION_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, MAX_RETAINED_BYTES)
