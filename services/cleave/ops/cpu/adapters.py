"""Lays a LoRA adapter out as the kernels read it: in float32, and in the order in which a step reads it."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from cleave.ops.base import Floats, LowRank
from cleave.ops.cpu.instructions import LANES, LoraLayer, LoraUpdate
from cleave.ops.cpu.memory import Region, encode


def pack_adapter(layers: Sequence[Sequence[LowRank]]) -> Region:
    """A `LoraLayer` for each."""
    shapes = [(sum(len(each.a) for each in updates), updates[0].a.shape[1]) for updates in layers if updates]
    shapes += [each.b.shape for updates in layers for each in updates]
    # One array, so that it may get huge pages.
    memory = np.zeros(LANES + sum(-(-lines // LANES) * LANES * depth for lines, depth in shapes), np.float32)
    used = -memory.ctypes.data // 4 % LANES  # no vector straddles two cache lines

    def place(matrix: Floats) -> Region:
        """[lines, depth] as [lines / LANES, depth, LANES]"""
        nonlocal used
        groups = np.pad(matrix, ((0, -len(matrix) % LANES), (0, 0))).reshape(-1, LANES, matrix.shape[1])
        own, used = memory[used : used + groups.size], used + groups.size
        own.reshape(len(groups), -1, LANES)[...] = groups.transpose(0, 2, 1)
        return Region(own.ctypes.data, memory)

    records = []
    for updates in layers:
        a = place(np.concatenate([each.a for each in updates])) if updates else None
        ranks = [0, *accumulate(len(each.a) for each in updates)]
        parts = [
            LoraUpdate(each.first, len(each.b), first_rank, len(each.a), place(each.b))
            for each, first_rank in zip(updates, ranks, strict=False)
        ]
        records.append(LoraLayer(-(-ranks[-1] // LANES), a, len(parts), _table(parts)))
    return _table(records)


def _table(records: Sequence[LoraLayer | LoraUpdate]) -> Region:
    words = array("q", b"".join(map(encode, records)))
    return Region(words.buffer_info()[0], (words, records))
