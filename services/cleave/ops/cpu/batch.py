"""A `Batch` as the kernels read it, checked so that they cannot be led out of bounds."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cleave.ops.base import Batch, Ints, Weight
from cleave.ops.checks import adapter_tiles, require
from cleave.ops.cpu.instructions import LORA_ROWS, BatchRecord
from cleave.ops.cpu.memory import Region


@dataclass
class Bounds:
    """What a program's instructions index with a batch's numbers."""

    vocabulary: float = math.inf
    embedding_width: int | None = None
    blocks: int | None = None
    block_size: int = 1
    adapters: Mapping[int, Weight] | None = None


def _within(values: Sequence[int], end: float) -> bool:
    return not values or (min(values) >= 0 and max(values) < end)


def _ints(values: Ints) -> "array[int]":
    """Weights push NumPy's code out of the caches in every step, and on few rows plain Python is then far quicker."""
    return array("i", values.astype(np.int32, copy=False).tobytes())


def batch_record(batch: Batch, bounds: Bounds) -> BatchRecord:
    arrays = [*map(_ints, (batch.token_ids, batch.positions, batch.starts, batch.block_tables, batch.output_rows))]
    token_ids, positions, starts, tables, output_rows = arrays
    rows, width = len(positions), batch.block_tables.shape[-1]
    require(len(output_rows) <= rows and _within(output_rows, rows), "An output row is not in the batch.")
    if bounds.vocabulary < math.inf:
        require(len(token_ids) == rows, "The batch needs one token id for each position.")
        require(_within(token_ids, bounds.vocabulary), "A token id is outside the vocabulary.")
    media_count, media_rows, media = 0, None, None
    if bounds.embedding_width and batch.media_rows is not None and batch.media is not None:
        media_count, order = len(batch.media_rows), np.argsort(batch.media_rows)
        require(batch.media.shape == (media_count, bounds.embedding_width), "The media do not fit the rows.")
        media_rows = Region.holding(batch.media_rows[order], np.int32)
        media = Region.holding(batch.media[order], np.float32)
    rotary = batch.rotary_positions
    if bounds.blocks is not None:
        require(rotary is None or rotary.shape == (3, rows), "Rotary needs three axes.")
        _check_pages(positions, starts, tables, width, bounds.blocks, bounds.block_size)
    counts = rows, len(output_rows), len(starts) - 1, width, media_count
    rotary_positions = None if rotary is None else Region.holding(rotary, np.int32)
    lora = (0, None) if bounds.adapters is None else _lora_plan(batch, bounds.adapters)
    return BatchRecord._make((*counts, *map(Region.of_array, arrays), rotary_positions, media_rows, media, *lora))


def _lora_plan(batch: Batch, slots: Mapping[int, Weight]) -> tuple[int, Region]:
    plan = array("q")
    for first, rows, adapter in adapter_tiles(batch, slots, LORA_ROWS):
        plan.extend((first, rows, adapter.address))
    return len(plan) // 3, Region.of_array(plan)


def _check_pages(
    positions: "array[int]", starts: Sequence[int], tables: Sequence[int], width: int, blocks: int, block_size: int
) -> None:
    covered = starts[0] == 0 and starts[-1] == len(positions) and sorted(starts) == list(starts)
    require(covered, "The sequences do not cover the rows.")
    require(not positions or len(tables) == (len(starts) - 1) * width, "Each sequence needs a block table.")
    for sequence, (start, end) in enumerate(pairwise(starts)):
        if own := positions[start:end].tolist():
            require(_within(own, width * block_size), "A position is past its block table.")
            require(own == list(range(own[0], own[0] + len(own))), "A sequence's positions are not consecutive.")
            used = tables[sequence * width : sequence * width + own[-1] // block_size + 1]
            require(_within(used, blocks), "A block is outside the KV cache.")
