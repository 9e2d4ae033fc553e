"""Deals a step's attention out to programs, as the tables that `kernels.attention` reads. It changes no result."""

from dataclasses import dataclass

import numpy as np

from cleave.ops.base import Batch, Ints

RANGE = 256  # keys; with KEYS it fixes the order of summing
KEYS = 64
QUERIES = 64  # in a tile; the same in decode, which then runs the very machine code of prefill
PARTIAL_QUERIES = 8192  # room for the sums of ranges that go to programs of their own
MOST_RANGES = 2048


@dataclass(frozen=True)
class Planner:
    group: int  # query heads for each KV head
    items: int  # for each KV head, that would keep the GPU evenly busy
    causal: bool

    def plan(self, batch: Batch) -> tuple[Ints, Ints]:
        """The items and the merges."""
        starts, width = batch.starts, batch.block_tables.shape[1]
        first_rows, rows = starts[:-1], starts[1:] - starts[:-1]
        queries, first_positions = rows * self.group, batch.positions[np.minimum(first_rows, starts[-1] - 1)]
        lengths, tiles = first_positions + rows, -(-queries // QUERIES)
        ranges = -(-lengths // RANGE)
        # A sequence with few queries and more than its share of the keys has each range summed by a program.
        shared = (tiles == 1) & (ranges > max(1, int(ranges @ tiles) // self.items))
        shared &= np.cumsum(shared * ranges * np.maximum(queries, PARTIAL_QUERIES // MOST_RANGES)) <= PARTIAL_QUERIES
        room = shared * ranges * queries
        partials = np.cumsum(room) - room

        of, index = _each(np.where(shared, ranges, tiles))
        split = shared[of]
        first_query, first_key = ~split * index * QUERIES, split * index * RANGE
        seen = first_positions[of] - (first_query + QUERIES) // -self.group if self.causal else lengths[of]
        stop = np.minimum(lengths[of], np.where(split, first_key + RANGE, seen))
        partial = np.where(split, partials[of] + index * queries[of], -1)
        items = _table(
            first_rows[of], first_positions[of], first_query, queries[of], of * width, first_key, stop, partial
        )
        items[1:] = items[1 + np.argsort(first_key - stop)]  # the longest first

        of, index = _each(shared * rows)
        return items, _table(first_rows[of] + index, partials[of] + index * self.group, queries[of], ranges[of])

    def most_items(self, rows: int) -> int:
        return rows * -(-self.group // QUERIES) + MOST_RANGES


def _each(counts: Ints) -> tuple[Ints, Ints]:
    """For every one of the things counted, whose it is and its place among that one's."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (np.cumsum(counts, dtype=np.int32) - counts)[owners]


def _table(*columns: Ints) -> Ints:
    """Under a line that holds the number of lines."""
    table = np.full((1 + len(columns[0]), len(columns)), len(columns[0]), np.int32)
    table[1:] = np.transpose(columns)
    return table
