"""What a program does between two kernels when its model is sharded among ranks.

These are given memory and counts, never tensors: a program reuses the memory of a tensor that nothing refers to.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.ops.cpu.memory import Region, RowCount
from cleave.ops.device import Buffer
from cleave.ops.group import Group
from cleave.ops.paddle_tensors import writable


def gather(group: Group, count: RowCount, x: Region, shard: int, stacked: Region, y: Region, width: int) -> None:
    """`x` is [rows, shard] and `y` [rows, width]; `stacked` has room for [ranks, rows, shard]."""
    if not (rows := count.read()):
        return
    result, size = _view(y, np.float32, rows * width).reshape(rows, width), 4 * rows * shard
    if width == shard:
        result[:] = _view(x, np.float32, rows * shard).reshape(rows, shard)
        group.broadcast(Buffer(y.address, size, y.owner))
        return
    group.all_gather(Buffer(stacked.address, group.size * size, stacked.owner), Buffer(x.address, size, x.owner))
    parts = _view(stacked, np.float32, group.size * rows * shard).reshape(group.size, rows, shard)
    for part, first in zip(parts, range(0, width, shard), strict=False):
        result[:, first : first + shard] = part[:, : width - first]


def take_slots(held: range, ends: Region, sources: Region, own_ends: Region, own_sources: Region) -> None:
    """Of the slots that `MoeSort` gave out, those of the `held` experts, counted from 0."""
    own = _slots(held, ends)
    _view(own_ends, np.int64, len(held))[:] = _view(ends, np.int64, held.stop)[held.start :] - own.start
    _view(own_sources, np.int32, len(own))[:] = _view(sources, np.int32, own.stop)[own.start :]


def merge_slots(group: Group, held: range, ends: Region, slots: RowCount, x: Region, y: Region, width: int) -> None:
    """Fills all the slots of `y` from each rank's own in `x`."""
    if not (floats := slots.read() * width):
        return
    own, result = _slots(held, ends), _view(y, np.float32, floats)
    result[:] = 0
    result[own.start * width : own.stop * width] = _view(x, np.float32, len(own) * width)
    group.merge(Buffer(y.address, 4 * floats, y.owner))


def _slots(held: range, ends: Region) -> range:
    words = _view(ends, np.int64, held.stop)
    return range(words[held.start - 1] if held.start else 0, words[-1])


def _view(memory: Region, dtype: type[np.generic], count: int) -> NDArray[Any]:
    return np.ndarray(count, dtype, writable(memory.owner))
