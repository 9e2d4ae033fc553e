"""Bounds the bytes of all workers that share a disk tier. They write in turns, under the lock of one small file.

That file counts the bytes. They are added before they are written, so a worker that dies leaves the count too high,
never too low. It is made exact whenever the files are listed for eviction. Readers take no lock.
"""

import errno
import fcntl
import os
import sys
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from struct import Struct

import numpy as np

from cleave.kv.tiers.base import KEPT_SHARE
from cleave.kv.tiers.folder import open_private, own_files

_USAGE = "cleave-kv.usage"
_COUNT = Struct("<qq")  # the bytes and their complement, which shows damage
_PAGE_BYTES = 4096
_TURN_SECONDS = 5.0  # whoever has the lock may be frozen
_POLL_SECONDS = 0.002
_SPARE_BYTES, _SPARE_SHARE = 1 << 30, 20  # the lesser stays free on the disk, for logs and other caches


def footprint(size: int) -> int:
    """What a file takes of the disk."""
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


class DiskQuota:
    def __init__(self, limit: int) -> None:
        self._limit = limit - _PAGE_BYTES  # the count's own
        self._counted = False  # once by each worker, as a power cut may have left an old count

    @contextmanager
    def turn(self, folder: int) -> Iterator[Callable[[int], None]]:
        """Gives a function that makes room for so many bytes, and counts them. Both raise OSError."""
        usage = open_private(folder, _USAGE, os.O_RDWR | os.O_CREAT)
        try:
            _lock(usage)
            yield partial(self._reserve, folder, usage)
        finally:
            os.close(usage)

    def _reserve(self, folder: int, usage: int, size: int) -> None:
        used, free = _read_count(usage) if self._counted else None, _free_bytes(folder)
        if used is None or used + size > self._limit or size > free:
            used, self._counted = self._evict(folder, size, free), True
            free = _free_bytes(folder)
        fits = not size or size <= min(self._limit - used, free)
        os.pwrite(usage, _COUNT.pack(count := used + size * fits, ~count), 0)
        if not fits:
            raise OSError(errno.ENOSPC, "the disk is full")

    def _evict(self, folder: int, size: int, free: int) -> int:
        """Removes the files that were used longest ago, if `size` more bytes do not fit. Gives the bytes left."""
        names, times, sizes = [], array("q"), array("q")
        for name, status in own_files(folder):
            names.append(name)
            times.append(min(max(status.st_mtime_ns, 0), sys.maxsize))
            sizes.append(footprint(status.st_size))
        if (used := sum(sizes)) + size > (room := min(self._limit, used + free)):
            for oldest in np.argsort(times):  # `sorted` would keep the interpreter from the engine meanwhile
                if used <= min(room * KEPT_SHARE, room - size):
                    break
                with suppress(FileNotFoundError):
                    os.unlink(names[oldest], dir_fd=folder)
                used -= sizes[oldest]
        return used


def _lock(usage: int) -> None:
    deadline = time.monotonic() + _TURN_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(usage, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_POLL_SECONDS)
    raise OSError(errno.ETIMEDOUT, f"another worker has had the folder's lock for {_TURN_SECONDS:g} s")


def _read_count(usage: int) -> int | None:
    count, complement = _COUNT.unpack(os.pread(usage, _COUNT.size, 0).ljust(_COUNT.size, b"\0"))
    return count if 0 <= count == ~complement else None


def _free_bytes(folder: int) -> int:
    disk = os.fstatvfs(folder)
    return max(0, disk.f_bavail * disk.f_frsize - min(_SPARE_BYTES, disk.f_blocks * disk.f_frsize // _SPARE_SHARE))
