"""A `Batch` on its way to the followers."""

import numpy as np

from cleave.ops.base import Batch, Ints
from cleave.v1.ranks_pb2 import RankBatch


def pack_batch(batch: Batch) -> RankBatch:
    return RankBatch(
        token_ids=_bytes(batch.token_ids),
        positions=_bytes(batch.positions),
        starts=_bytes(batch.starts),
        block_tables=_bytes(batch.block_tables),
        output_rows=_bytes(batch.output_rows),
        rotary_positions=_bytes(batch.rotary_positions),
        media_rows=_bytes(batch.media_rows),
        media=b"" if batch.media is None else batch.media.astype(np.float32, copy=False).tobytes(),
    )


def unpack_batch(packed: RankBatch) -> Batch:
    starts, media_rows = _ints(packed.starts), _ints(packed.media_rows)
    return Batch(
        token_ids=_ints(packed.token_ids),
        positions=_ints(packed.positions),
        starts=starts,
        block_tables=_ints(packed.block_tables).reshape(len(starts) - 1, -1),
        output_rows=_ints(packed.output_rows),
        rotary_positions=_ints(packed.rotary_positions).reshape(3, -1) if packed.rotary_positions else None,
        media_rows=media_rows if media_rows.size else None,
        media=np.frombuffer(packed.media, np.float32).reshape(len(media_rows), -1) if media_rows.size else None,
    )


def _bytes(values: Ints | None) -> bytes:
    return b"" if values is None else values.astype(np.int32, copy=False).tobytes()


def _ints(data: bytes) -> Ints:
    return np.frombuffer(data, np.int32)
