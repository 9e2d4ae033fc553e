"""Deals a step's attention out to programs, as the tables that `kernels.attention` reads. It changes no result."""

from dataclasses import dataclass

import numpy as np

from cleave.ops.base import Batch, Ints

RANGE = 256  # keys; with KEYS it fixes the order of summing
KEYS = 64
PARTIAL_QUERIES = 8192  # room for the sums of ranges that go to programs of their own
MOST_RANGES = 2048


@dataclass(frozen=True)
class Planner:
    group: int  # query heads for each KV head
    tile: int  # queries
    programs: int  # for each KV head, that keep the GPU busy
    causal: bool

    def plan(self, batch: Batch) -> tuple[Ints, Ints]:
        """The items and the merges."""
        starts, width = batch.starts, batch.block_tables.shape[1]
        first_rows, rows = starts[:-1], starts[1:] - starts[:-1]
        queries, first_positions = rows * self.group, batch.positions[np.minimum(first_rows, starts[-1] - 1)]
        lengths, tiles = first_positions + rows, -(-queries // self.tile)
        ranges = -(-lengths // RANGE)
        # A sequence with few queries and more than its share of the keys has each range summed by a program.
        shared = (tiles == 1) & (ranges > max(1, int(ranges @ tiles) // self.programs))
        shared &= np.cumsum(shared * ranges * np.maximum(queries, PARTIAL_QUERIES // MOST_RANGES)) <= PARTIAL_QUERIES
        room = shared * ranges * queries
        partials = np.cumsum(room) - room

        of, index = _each(np.where(shared, ranges, tiles))
        split = shared[of]
        items = np.empty((1 + len(of), 8), np.int32)
        items[0], lines = len(of), items[1:]
        lines[:, 0], lines[:, 1], lines[:, 3], lines[:, 4] = (
            first_rows[of],
            first_positions[of],
            queries[of],
            of * width,
        )
        lines[:, 2], lines[:, 5] = ~split * index * self.tile, split * index * RANGE
        seen = lines[:, 1] + -(-(lines[:, 2] + self.tile) // self.group) if self.causal else lengths[of]
        lines[:, 6] = np.minimum(lengths[of], np.where(split, lines[:, 5] + RANGE, seen))
        lines[:, 7] = np.where(split, partials[of] + index * queries[of], -1)
        lines[:] = lines[np.argsort(lines[:, 5] - lines[:, 6])]  # the longest first

        of, index = _each(shared * rows)
        merges = np.empty((1 + len(of), 4), np.int32)
        merges[0], lines = len(of), merges[1:]
        lines[:, 0], lines[:, 1] = first_rows[of] + index, partials[of] + index * self.group
        lines[:, 2], lines[:, 3] = queries[of], ranges[of]
        return items, merges

    def most_items(self, rows: int) -> int:
        return rows * -(-self.group // self.tile) + MOST_RANGES


def _each(counts: Ints) -> tuple[Ints, Ints]:
    """For every one of the things counted, whose it is and its place among that one's."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (np.cumsum(counts, dtype=np.int32) - counts)[owners]
