"""Kernels that take each row by itself: embedding, selection and norms."""

import math

from cleave.ops.cpu.instructions import LANES, PANEL, SLAB, SLAB_BYTES, BatchRecord, Embed, Norm, Select
from cleave.ops.cpu.kernels.language import (
    Pointer,
    address,
    fma,
    keep,
    kernel,
    load,
    parts,
    reader,
    splat,
    store,
    total,
)
from cleave.ops.cpu.kernels.tiles import widen

ITEM_ROWS = 4  # rows in one item of work

read_batch, read_embed, read_select, read_norm = reader(BatchRecord), reader(Embed), reader(Select), reader(Norm)


@kernel
def plan_rows(words: Pointer, threads: int) -> int:
    """For records that begin with a count of rows, or with a batch, which begins with one."""
    return parts(read_norm(words).rows[0], ITEM_ROWS)


@kernel
def rows_of(item: int, rows: int) -> range:
    return range(item * ITEM_ROWS, min(rows, (item + 1) * ITEM_ROWS))


@kernel
def copy(x: Pointer, y: Pointer, count: int) -> None:
    for index in range(0, count, LANES):
        store(y + index, load(x + index), count - index)


@kernel
def rank(ascending: Pointer, count: int, value: int) -> int:
    """How many of the numbers are at most `value`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle] <= value else (low, middle)
    return low


@kernel
def embed(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_embed(words)
    batch, slabs = read_batch(op.batch), parts(op.width, SLAB)
    for row in rows_of(item, batch.rows):
        y, medium = op.y + row * op.width, rank(batch.media_rows, batch.media_count, row) - 1
        if medium >= 0 and batch.media_rows[medium] == row:
            for column in range(op.width):  # the caller's own array, which has no room to spare
                y[column] = batch.media[medium * op.width + column]
            continue
        token = batch.token_ids[row]
        for slab in range(slabs):
            place = address(op.table) + (token // PANEL * slabs + slab) * SLAB_BYTES[op.form]
            widen(op.form, place, address(scratch))
            for column in range(min(SLAB, op.width - slab * SLAB)):
                y[slab * SLAB + column] = scratch[column * PANEL + token % PANEL] * op.scale


@kernel
def select(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_select(words)
    for row in rows_of(item, op.rows[0]):
        copy(op.x + read_batch(op.batch).output_rows[row] * op.width, op.y + row * op.width, op.width)


@kernel
def normalize(x: Pointer, y: Pointer, width: int, weight: Pointer, mean: float, eps: float) -> None:
    squares = splat(0)
    for index in range(0, width, LANES):
        values = keep(load(x + index) - mean, width - index, 0)
        squares = fma(values, values, squares)
    scale = 1 / math.sqrt(total(squares) / width + eps)
    for index in range(0, width, LANES):
        store(y + index, (load(x + index) - mean) * scale * load(weight + index), width - index)


@kernel
def norm(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_norm(words)
    for row in rows_of(item, op.rows[0]):
        x, y = op.x + row * op.width, op.y + row * op.width
        if not address(op.bias):
            normalize(x, y, op.width, op.weight, 0.0, op.eps)
            continue
        sums = splat(0)
        for index in range(0, op.width, LANES):
            sums = sums + keep(load(x + index), op.width - index, 0)
        normalize(x, y, op.width, op.weight, total(sums) / op.width, op.eps)
        for index in range(0, op.width, LANES):
            store(y + index, load(y + index) + load(op.bias + index), op.width - index)
