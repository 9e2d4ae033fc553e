"""A `Batch` as the kernels read it, checked so that they cannot be led out of bounds."""

import math
from dataclasses import dataclass

import numpy as np

from cleave.ops.base import Batch, Ints
from cleave.ops.tuned.instructions import Step
from cleave.ops.tuned.memory import Memory


@dataclass
class Bounds:
    """What a program's instructions index with a batch's numbers."""

    vocabulary: float = math.inf
    embedding_width: int | None = None
    blocks: int | None = None
    block_size: int = 1


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _within(values: Ints, end: float) -> bool:
    return not values.size or bool(values.min() >= 0 and values.max() < end)


def _ints(values: Ints | None) -> Memory | None:
    return None if values is None else Memory.holding(values, np.int32)


def make_step(batch: Batch, bounds: Bounds) -> Step:
    rows, sequences = len(batch.positions), len(batch.starts) - 1
    require(len(batch.output_rows) <= rows and _within(batch.output_rows, rows), "An output row is not in the batch.")
    if bounds.vocabulary < math.inf:
        require(len(batch.token_ids) == rows, "The batch needs one token id for each position.")
        require(_within(batch.token_ids, bounds.vocabulary), "A token id is outside the vocabulary.")
    media_rows = media = None
    if bounds.embedding_width and batch.media_rows is not None and batch.media is not None:
        require(batch.media.shape == (len(batch.media_rows), bounds.embedding_width), "The media do not fit the rows.")
        order = np.argsort(batch.media_rows)
        media_rows, media = batch.media_rows[order], Memory.holding(batch.media[order], np.float32)
    if bounds.blocks is not None:
        _check_pages(batch, bounds.blocks, bounds.block_size)
    return Step(
        rows,
        len(batch.output_rows),
        sequences,
        batch.block_tables.shape[-1],
        0 if media_rows is None else len(media_rows),
        _ints(batch.token_ids),
        _ints(batch.positions),
        _ints(batch.starts),
        _ints(batch.block_tables),
        _ints(batch.output_rows),
        _ints(batch.rotary_positions),
        _ints(media_rows),
        media,
    )


def _check_pages(batch: Batch, blocks: int, block_size: int) -> None:
    rows, starts, tables = len(batch.positions), batch.starts, batch.block_tables
    sizes = starts[1:] - starts[:-1]
    require(starts[0] == 0 and starts[-1] == rows and _within(sizes, rows + 1), "The sequences do not cover the rows.")
    require(batch.rotary_positions is None or batch.rotary_positions.shape == (3, rows), "Rotary needs three axes.")
    if not rows:
        return
    require(len(tables) == len(sizes), "The batch needs one block table for each sequence.")
    require(_within(batch.positions, tables.shape[1] * block_size), "A position is past its block table.")
    lasts = batch.positions[starts[1:] - 1]
    consecutive = np.repeat(lasts - starts[1:] + 1, sizes) + np.arange(rows)
    require((batch.positions == consecutive).all(), "A sequence's positions are not consecutive.")
    if not _within(tables, blocks):  # then it had better be the padding
        used = np.arange(tables.shape[1]) <= np.where(sizes > 0, lasts // block_size, -1)[:, None]
        require(_within(tables[used], blocks), "A block is outside the KV cache.")
