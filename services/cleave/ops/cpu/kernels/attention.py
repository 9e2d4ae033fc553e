"""Attention over pages.

Each range of keys gives a query a partial result: its largest score, the sum of its exponentials and their sum of
values. Partials are folded together in the order of their ranges. One thread does it all for a unit of queries
that share a KV head, unless there are too few units to go round: then the ranges are dealt out, and `merge` folds.
Both ways do the same arithmetic.

A plan holds the words named below, then the sequence and the first query of each unit. A sequence's queries for
one KV head are counted row by row, and within a row head by head.
"""

import math

from cleave.ops.cpu.instructions import LANES, PAGE, PANEL, QUERIES, RANGE, Attend, BatchRecord, Merge, Pages
from cleave.ops.cpu.kernels.language import (
    Pointer,
    address,
    exp,
    fma,
    keep,
    kernel,
    larger,
    largest,
    load,
    parts,
    reader,
    splat,
    store,
    total,
    words_at,
)
from cleave.ops.cpu.kernels.rows import copy, rank, read_batch
from cleave.ops.cpu.kernels.tiles import HEAD_PITCH, SCORE_PITCH, score_tile, tile_rows, value_tile

UNITS, SPLIT, FIRST_UNIT = range(3)  # SPLIT: the ranges that each unit is dealt out as, or 1
PEAK, WHOLE, VALUES = 0, 1, LANES  # the floats of a partial
UNITS_PER_THREAD = 8  # enough to keep the threads evenly busy

read_pages, read_attend, read_merge = reader(Pages), reader(Attend), reader(Merge)


@kernel
def page_address(pages: Pages, sequence: int, kv_head: int, position: int) -> int:
    batch = read_batch(pages.batch)
    block: int = batch.block_tables[sequence * batch.table_width + (position >> pages.block_shift)]
    slot = (kv_head << pages.block_shift) + (position & (1 << pages.block_shift) - PAGE)
    token_bytes = 2 * pages.head_size * pages.element_bytes
    return address(pages.memory) + block * pages.block_bytes + pages.layer_offset + slot * token_bytes


@kernel
def visible(batch: BatchRecord, causal: int, sequence: int, row: int) -> int:
    """How many keys the row sees."""
    position: int = batch.positions[row if causal else batch.starts[sequence + 1] - 1]
    return position + 1


@kernel
def add_bias(scores: Pointer, bias: Pointer, count: int) -> None:
    for index in range(0, count, LANES):
        store(scores + index, load(scores + index) + load(bias + index), count - index)


@kernel
def exponentiate(scores: Pointer, count: int, width: int) -> tuple[float, float]:
    """Replaces `count` scores by e^(score - peak), and the rest of `width` by 0. Gives the peak and the sum."""
    peaks, sums = splat(-math.inf), splat(0)
    for index in range(count - count % LANES, width, LANES):
        store(scores + index, keep(load(scores + index), count - index, -math.inf), LANES)
    for index in range(0, count, LANES):
        peaks = larger(load(scores + index), peaks)
    peak = largest(peaks)
    for index in range(0, width, LANES):
        probs = exp(load(scores + index) - peak)
        store(scores + index, probs, LANES)
        sums = sums + probs
    return peak, total(sums)


@kernel
def fold(result: Pointer, partial: Pointer, size: int, number: int) -> None:
    """Adds the partial of range `number` to the result of the ranges before it."""
    if number == 0:
        copy(partial, result, VALUES + size)
        return
    peak = max(result[PEAK], partial[PEAK])
    old, new = exp(splat(result[PEAK] - peak)), exp(splat(partial[PEAK] - peak))
    store(result, fma(load(result), old, load(partial) * new), LANES)
    result[PEAK] = peak
    for index in range(VALUES, VALUES + size, LANES):
        store(result + index, fma(load(result + index), old, load(partial + index) * new), LANES)


@kernel
def finish(result: Pointer, y: Pointer, size: int) -> None:
    for index in range(0, size, LANES):
        store(y + index, load(result + VALUES + index) / result[WHOLE], size - index)


@kernel
def plan_attend(words: Pointer, threads: int) -> int:
    op = read_attend(words)
    pages = read_pages(op.pages)
    batch = read_batch(pages.batch)
    units, longest = 0, 0
    for sequence in range(batch.sequences):
        end = batch.starts[sequence + 1]
        for query in range(0, (end - batch.starts[sequence]) * pages.heads // pages.kv_heads, QUERIES):
            op.plan[FIRST_UNIT + 2 * units], op.plan[FIRST_UNIT + 2 * units + 1] = sequence, query
            units, longest = units + 1, max(longest, batch.positions[end - 1] + 1)
    split = parts(longest, RANGE)
    fits = batch.rows * pages.heads * split * (VALUES + pages.head_size) <= op.partial_floats
    if threads == 1 or units * pages.kv_heads >= UNITS_PER_THREAD * threads or not fits:
        split = 1
    op.plan[UNITS], op.plan[SPLIT] = units, split
    return pages.kv_heads * units * split


@kernel
def attend(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_attend(words)
    pages = read_pages(op.pages)
    batch, size, group = read_batch(pages.batch), pages.head_size, pages.heads // pages.kv_heads
    units, split = op.plan[UNITS], op.plan[SPLIT]
    kv_head, unit = item // (units * split), op.plan + FIRST_UNIT + 2 * (item // split % units)
    sequence, first_row = unit[0], batch.starts[unit[0]]
    count = min(QUERIES, (batch.starts[sequence + 1] - first_row) * group - unit[1])

    queries = scratch
    results = queries + QUERIES * HEAD_PITCH
    partials = results + QUERIES * HEAD_PITCH
    scores = partials + QUERIES * HEAD_PITCH
    heads = words_at(address(scores + QUERIES * SCORE_PITCH))  # each query's index in [rows, heads]
    lengths = heads + QUERIES
    places = lengths + QUERIES  # the addresses of a range's pages, and of the next range's

    for query in range(count):
        row = first_row + (unit[1] + query) // group
        heads[query] = row * pages.heads + kv_head * group + (unit[1] + query) % group
        lengths[query] = visible(batch, op.causal, sequence, row)
        copy(op.queries + heads[query] * size, queries + query * HEAD_PITCH, size)
    length, tiles = lengths[count - 1], parts(count, tile_rows())
    token_bytes = size * pages.element_bytes
    first_range, end_range = item % split, parts(length, RANGE)

    for number in range(first_range, end_range if split == 1 else min(end_range, first_range + 1)):
        start = number * RANGE
        for page in range(parts(min(RANGE, length - start), PAGE) + RANGE // PAGE):
            places[page] = page_address(pages, sequence, kv_head, min(start + page * PAGE, length - 1))
        for tile in range(tiles):
            first, end = count * tile // tiles, count * (tile + 1) // tiles
            while first < end and lengths[first] <= start:
                first += 1
            if first == end:
                continue
            height, tokens = end - first, min(RANGE, lengths[end - 1] - start)
            for page in range(0, parts(tokens, PAGE), 2):
                score_tile(
                    pages.element_bytes,
                    height,
                    address(queries + first * HEAD_PITCH),
                    places[page] + PAGE * token_bytes,
                    places[page + 1] + PAGE * token_bytes,
                    size,
                    address(scores + page * PAGE),
                    places[page + 2],
                    places[page + 3],
                )
            for index in range(height):
                partial, seen = partials + index * HEAD_PITCH, min(tokens, lengths[first + index] - start)
                if address(op.bias):
                    head, position = heads[first + index] % pages.heads, heads[first + index] // pages.heads - first_row
                    bias = op.bias + (head * (2 * op.reach + 1) + op.reach + start - position)
                    add_bias(scores + index * SCORE_PITCH, bias, seen)
                store(partial, splat(0), LANES)
                partial[PEAK], partial[WHOLE] = exponentiate(scores + index * SCORE_PITCH, seen, tokens)
            for column in range(0, size, PANEL):
                offset, y = column * pages.element_bytes, address(partials + VALUES + column)
                value_tile(
                    pages.element_bytes, height, address(scores), address(places), tokens, offset, token_bytes, y
                )
            for index in range(height):
                partial = partials + index * HEAD_PITCH
                if split == 1:
                    fold(results + (first + index) * HEAD_PITCH, partial, size, number)
                else:
                    place = op.partials + (heads[first + index] * split + number) * (VALUES + size)
                    copy(partial, place, VALUES + size)
    if split == 1:
        for query in range(count):
            finish(results + query * HEAD_PITCH, op.y + heads[query] * size, size)


@kernel
def plan_merge(words: Pointer, threads: int) -> int:
    op = read_merge(words)
    return read_batch(read_pages(op.pages).batch).rows if op.plan[SPLIT] > 1 else 0


@kernel
def merge(words: Pointer, row: int, scratch: Pointer) -> None:
    op = read_merge(words)
    pages = read_pages(op.pages)
    batch, size = read_batch(pages.batch), pages.head_size
    length = visible(batch, op.causal, rank(batch.starts, batch.sequences, row) - 1, row)
    for head in range(row * pages.heads, (row + 1) * pages.heads):
        for number in range(parts(length, RANGE)):
            fold(scratch, op.partials + (head * op.plan[SPLIT] + number) * (VALUES + size), size, number)
        finish(scratch, op.y + head * size, size)
