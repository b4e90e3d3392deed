"""Tuning of glibc's memory allocator."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def set_malloc_thresholds() -> None:
    """Make glibc retain freed activations, which it would otherwise unmap and page-fault in again at every step.

    The thresholds cannot be read back or restored, so only a program that owns its process may call this.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # glibc's maximum
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
