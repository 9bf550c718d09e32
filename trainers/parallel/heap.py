"""Has glibc give freed host memory back to the system, at the price of page faults."""

import ctypes
import os

from rungway.common import size_limits

_M_MMAP_THRESHOLD = -3
_LOW_THRESHOLD, _HIGHEST_THRESHOLD = size_limits.MIB, 32 * size_limits.MIB
_LIBC = ctypes.CDLL(None)


def return_freed_memory(eagerly: bool) -> None:
    """Unmap every large buffer as it is freed, or stop doing so. Without glibc, do nothing."""
    if hasattr(_LIBC, "malloc_trim"):
        usual = int(os.environ.get("MALLOC_MMAP_THRESHOLD_", _HIGHEST_THRESHOLD))
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _LOW_THRESHOLD if eagerly else usual)
        _LIBC.malloc_trim(0)
