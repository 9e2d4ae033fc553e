"""Lays a step's chunks end to end as the `Batch` that a model reads."""

from collections.abc import Iterable, Mapping
from itertools import accumulate

import numpy as np

from cleave.engine.sequence import Chunk, Sequence
from cleave.ops.base import Batch, Ints


def adapter_runs(slots: Iterable[int | None], starts: list[int]) -> Ints | None:
    """`Batch.adapters`, for pieces of rows that begin at `starts` and each have a slot or none."""
    runs: list[list[int]] = []
    for slot, start, stop in zip(slots, starts, starts[1:], strict=False):
        if slot is None or start == stop:
            continue
        if runs and runs[-1][1:] == [start, slot]:
            runs[-1][1] = stop
        else:
            runs.append([start, stop, slot])
    return np.array(runs, np.int32) if runs else None


def make_batch(chunks: list[Chunk], outputs: list[range], slots: Mapping[Sequence, int] | None = None) -> Batch:
    """`outputs` has, for each chunk, the positions whose hidden states are wanted. `slots` are those of adapters."""
    starts = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)]
    offsets = [first - chunk.start for first, chunk in zip(starts, chunks, strict=False)]  # from position to row
    positions = np.array([position for chunk in chunks for position in range(chunk.start, chunk.stop)], np.int32)
    tables = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
    rotary, placed = None, []
    for index, chunk in enumerate(chunks):
        sequence = chunk.sequence
        tables[index, : len(sequence.blocks)] = sequence.blocks
        if sequence.images is None:
            continue
        placed += [(rows + offsets[index], values) for rows, values in sequence.images.embeddings]
        if (own := sequence.images.rotary_positions(chunk.start, chunk.stop)) is not None:
            rotary = np.tile(positions, (3, 1)) if rotary is None else rotary
            rotary[:, starts[index] : starts[index + 1]] = own
    return Batch(
        token_ids=np.array([token for chunk in chunks for token in chunk.token_ids], np.int32),
        positions=positions,
        starts=np.array(starts, np.int32),
        block_tables=tables,
        output_rows=np.array(
            [p + offset for offset, some in zip(offsets, outputs, strict=True) for p in some], np.int32
        ),
        rotary_positions=rotary,
        media_rows=np.concatenate([rows for rows, _ in placed]) if placed else None,
        media=np.concatenate([values for _, values in placed]) if placed else None,
        adapters=adapter_runs((slots.get(chunk.sequence) for chunk in chunks), starts) if slots else None,
    )
