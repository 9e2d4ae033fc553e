"""A `Batch` on its way to the followers."""

import numpy as np

from cleave.ops.base import Batch
from cleave.v1.ranks_pb2 import RankArray, RankBatch


def pack_batch(batch: Batch) -> RankBatch:
    arrays = [(name, array) for name, array in vars(batch).items() if array is not None]
    return RankBatch(
        arrays=[RankArray(name=name, dtype=a.dtype.str, shape=a.shape, data=a.tobytes()) for name, a in arrays]
    )


def unpack_batch(packed: RankBatch) -> Batch:
    return Batch(**{each.name: np.frombuffer(each.data, each.dtype).reshape(each.shape) for each in packed.arrays})
