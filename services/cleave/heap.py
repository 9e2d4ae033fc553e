"""Gives the memory of large requests back once they have ended."""

import ctypes
import gc
import platform

_GARBAGE_BYTES = 16 << 20
# Its allocator keeps what each thread has freed, unless it is told otherwise.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_MMAP_THRESHOLD = -3


class Garbage:
    """A failed request's frames lie in cycles, and Python collects by the number of objects, not their size."""

    def __init__(self) -> None:
        self._bytes = 0
        if _GLIBC:
            _GLIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 20)  # or it rises to 32 MiB as large blocks are freed

    def add(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _GARBAGE_BYTES:
            self._bytes = 0
            gc.collect()
            if _GLIBC:
                _GLIBC.malloc_trim(0)
