"""The bytes of a KV pool, and how another process of the same user on the same host reads them.

A shared pool is a memory file with no path: it goes with its last process, and /dev/shm's size does not bound it.
"""

import mmap
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from cleave.v1.prefill_pb2 import SharedPool

Blocks = NDArray[np.uint8]  # [blocks, block bytes]


def allocate_pool(blocks: int, block_bytes: int, *, shared: bool) -> tuple[Blocks, SharedPool]:
    """Zeroed memory, whose pages are taken only as they are written. A shared pool lasts as long as the process."""
    place = SharedPool(token=secrets.token_bytes(16), blocks=blocks)
    size = blocks * block_bytes
    if shared and sys.platform == "linux":
        place.pid, place.descriptor = os.getpid(), os.memfd_create(_name(place))
        os.fchmod(place.descriptor, 0o600)
        os.ftruncate(place.descriptor, size)
        mapping = mmap.mmap(place.descriptor, size)
    else:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # on a page boundary, which NumPy's own memory is not
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8).reshape(blocks, block_bytes), place


@contextmanager
def open_pool(place: SharedPool) -> Iterator[int | None]:
    """A read-only descriptor of another process's pool, or None when it cannot be reached from here."""
    with ExitStack() as stack:
        descriptor = None
        if place.pid and sys.platform == "linux":
            with suppress(OSError):
                # On another host the pid is a stranger's. O_PATH pins whatever file it names without opening it,
                # and only the pool has the token in its name.
                pinned = os.open(f"/proc/{place.pid}/fd/{place.descriptor}", os.O_PATH)
                stack.callback(os.close, pinned)
                path = f"/proc/self/fd/{pinned}"
                if os.readlink(path).removesuffix(" (deleted)") == f"/memfd:{_name(place)}":
                    descriptor = os.open(path, os.O_RDONLY)
                    stack.callback(os.close, descriptor)
        yield descriptor


def _name(place: SharedPool) -> str:
    return f"cleave-kv-{place.token.hex()}"
