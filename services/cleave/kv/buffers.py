"""Large buffers that are used again, as touching fresh pages costs more than encrypting them."""

import mmap
import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

_SMALL_BYTES = 1 << 16
_spare: deque[mmap.mmap] = deque(maxlen=16)


def borrow(size: int) -> NDArray[np.uint8]:
    """Bytes of any content. They go back by themselves with their last view, which may be one that ZMQ holds."""
    if size < _SMALL_BYTES:
        return np.empty(size, np.uint8)
    try:
        memory = _spare.pop()  # the likeliest to be in the processor's cache
    except IndexError:
        memory = None
    if memory is None or len(memory) < size:
        # On a page boundary, as a pool is: some processors copy several times slower otherwise. It has room for a tag.
        memory = mmap.mmap(-1, size + _SMALL_BYTES, mmap.MAP_PRIVATE)
    array = np.frombuffer(memory, np.uint8, size)  # NumPy makes this the base of all views
    weakref.finalize(array, _spare.append, memory)
    return array
