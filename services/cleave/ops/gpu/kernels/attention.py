"""Attention over the paged cache, with one order of summing for prefill and decode.

A query's keys are cut at multiples of RANGE. Each range is summed from nothing, KEYS at a time, and the ranges are then
folded together in order: by the program that summed them, or by `merge` where several programs shared them. Keys and
ranges that a query may not see leave its sums as they are, bit for bit.

Sums are kept as (top, mass, acc): the largest score, in powers of two, the weights' sum relative to it, and the
weighted sum of the values.
"""

import triton.language as tl

from cleave.ops.gpu.kernels.prelude import at, begin, jit

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # as a top; unlike minus infinity, it can be taken from itself


@jit
def _fold(
    top: tl.tensor, mass: tl.tensor, acc: tl.tensor, new_top: tl.tensor, new_mass: tl.tensor, new_acc: tl.tensor
) -> tuple[tl.tensor, ...]:
    highest = tl.maximum(top, new_top)
    old, new = tl.exp2(top - highest), tl.exp2(new_top - highest)
    return highest, tl.fma(new_mass, new, mass * old), tl.fma(new_acc, new[:, None], acc * old[:, None])


@jit
def _nothing(QUERIES: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, ...]:
    return (
        tl.full((QUERIES,), LOWEST, tl.float32),
        tl.zeros((QUERIES,), tl.float32),
        tl.zeros((QUERIES, PADDED), tl.float32),
    )


@jit
def _add_keys(
    top: tl.tensor,
    mass: tl.tensor,
    acc: tl.tensor,
    queries: tl.tensor,
    last_seen: tl.tensor,
    keys_at: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    clear: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    bias_places: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_PITCH: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Every query sees the keys before `clear`. Slots from `stop` on may hold anything, so the last key stands in."""
    key, place = start + tl.arange(0, KEYS), tl.arange(0, PADDED)[None, :]
    held = tl.minimum(key, stop - 1)
    block = tl.load(table + held // BLOCK).to(tl.int64)
    where = keys_at + (block * BLOCK_PITCH + (held & (BLOCK - 1)) * SIZE)[:, None] + place
    keys = tl.load(where) if SIZE == PADDED else tl.load(where, place < SIZE, 0.0)
    scores = tl.dot(queries, keys.T)
    if bias is not None:  # the scores are yet to be scaled
        scores = tl.fma(tl.load(bias + bias_places[:, None] + held[None, :]), LOG2_E / scale, scores)
    if start + KEYS > clear:
        scores = tl.where(key[None, :] <= last_seen[:, None], scores, float("-inf"))
    highest = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, old = tl.exp2(tl.fma(scores, scale, -highest[:, None])), tl.exp2(top - highest)
    where += BLOCK * SIZE
    values = tl.load(where) if SIZE == PADDED else tl.load(where, place < SIZE, 0.0)
    return highest, tl.fma(mass, old, tl.sum(weights, 1)), tl.dot(weights.to(tl.float16), values, acc * old[:, None])


@jit
def attend(
    queries: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    items: tl.tensor,
    partials: tl.tensor,
    y: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    REACH: tl.constexpr,
    CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_PITCH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    RANGE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """An item is a tile of one sequence's queries, counted over its rows and a KV head's group, and a span of keys.

    `items` has their number in a first line of eight words, and then a line for each. `scale` includes log2(e).
    """
    begin()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, place = tl.program_id(0), tl.arange(0, PADDED)[None, :]
    keys_at = cache + kv_head * (2 * BLOCK * SIZE)
    for index in range(tl.program_id(1), tl.load(items), tl.num_programs(1)):
        item = items + 8 * (index + 1)
        first_row, first_position = tl.load(item), tl.load(item + 1)  # of the sequence, in this step
        first_query, count = tl.load(item + 2), tl.load(item + 3)  # of the tile, and all that the sequence has
        table, first_key, stop = tables + tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
        partial = tl.load(item + 7)  # where its sums go in `partials`; -1 if it has all the keys
        query = first_query + tl.arange(0, QUERIES)
        row, column = first_row + query[:, None] // GROUP, (kv_head * GROUP + query[:, None] % GROUP) * SIZE + place
        inside = (query[:, None] < count) & (place < SIZE)
        tile = tl.load(at(queries, row, column, HEADS * SIZE), inside, 0.0)
        if CAUSAL:
            last_seen, clear = first_position + query // GROUP, first_position + first_query // GROUP + 1
        else:
            last_seen, clear = tl.zeros_like(query) + stop - 1, stop
        # Where each query's bias for key 0 lies.
        bias_places = (kv_head * GROUP + query % GROUP) * (2 * REACH + 1) + REACH - tl.minimum(query // GROUP, REACH)

        top, mass, acc = _nothing(QUERIES, PADDED)
        part_top, part_mass, part_acc = _nothing(QUERIES, PADDED)
        for start in range(first_key, stop, KEYS):  # one loop over all the ranges, so that loads run ahead across them
            if start % RANGE == 0 and start > first_key:
                top, mass, acc = _fold(top, mass, acc, part_top, part_mass, part_acc)
                part_top, part_mass, part_acc = _nothing(QUERIES, PADDED)
            part_top, part_mass, part_acc = _add_keys(
                part_top, part_mass, part_acc, tile, last_seen, keys_at, table, start, stop, clear, scale,
                bias, bias_places, SIZE, BLOCK, BLOCK_PITCH, KEYS, PADDED,
            )  # fmt: skip
        top, mass, acc = _fold(top, mass, acc, part_top, part_mass, part_acc)

        if partial < 0:
            tl.store(at(y, row, column, HEADS * SIZE), acc * (1 / mass)[:, None], inside)
        else:
            line = partials + ((partial + query) * KV_HEADS + kv_head) * (PADDED + 4)
            tl.store(line[:, None] + place, acc, query[:, None] < count)
            tl.store(line + PADDED, top, query < count)
            tl.store(line + PADDED + 1, mass, query < count)


@jit
def merge(
    merges: tl.tensor,
    partials: tl.tensor,
    y: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """`merges` has their number in a first line of four words, and then a line for each row whose keys were shared."""
    begin()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, member, place = tl.program_id(0), tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED)[None, :]
    for index in range(tl.program_id(1), tl.load(merges), tl.num_programs(1)):
        entry = merges + 4 * (index + 1)
        row, first, stride, ranges = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        top, mass, acc = _nothing(PADDED_GROUP, PADDED)
        for some in range(0, ranges, 8):
            for more in tl.static_range(8):  # so that their loads overlap
                line = partials + ((first + (some + more) * stride + member) * KV_HEADS + kv_head) * (PADDED + 4)
                there = (member < GROUP) & (some + more < ranges)
                part_top, part_mass = tl.load(line + PADDED, there, LOWEST), tl.load(line + PADDED + 1, there, 0.0)
                part_acc = tl.load(line[:, None] + place, there[:, None], 0.0)
                top, mass, acc = _fold(top, mass, acc, part_top, part_mass, part_acc)
        column, inside = (kv_head * GROUP + member[:, None]) * SIZE + place, (member[:, None] < GROUP) & (place < SIZE)
        tl.store(at(y, row, column, HEADS * SIZE), acc * (1 / mass)[:, None], inside)
