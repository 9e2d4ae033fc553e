"""Kernels that take each row by itself: embedding, selection, sums, norms and activations."""

import math

from cleave.ops.cpu.instructions import (
    ACTIVATIONS,
    LANES,
    PANEL,
    SLAB,
    SLAB_BYTES,
    Activate,
    Add,
    BatchRecord,
    Embed,
    Norm,
    Select,
)
from cleave.ops.cpu.kernels.language import (
    Pointer,
    Vector,
    address,
    exp,
    fma,
    keep,
    kernel,
    larger,
    load,
    parts,
    reader,
    splat,
    store,
    total,
)
from cleave.ops.cpu.kernels.tiles import widen

ITEM_ROWS = 4  # rows in one item of work
SILU, GELU, GELU_TANH = map(ACTIVATIONS.index, ("silu", "gelu", "gelu_tanh"))

read_step, read_embed, read_select = reader(BatchRecord), reader(Embed), reader(Select)
read_add, read_norm, read_activate = reader(Add), reader(Norm), reader(Activate)


@kernel
def plan_rows(words: Pointer, threads: int) -> int:
    """For records that begin with a count of rows, or with a step, which begins with one."""
    return parts(read_add(words).rows[0], ITEM_ROWS)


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
    step, slabs = read_step(op.step), parts(op.width, SLAB)
    for row in rows_of(item, step.rows):
        y, medium = op.y + row * op.width, rank(step.media_rows, step.media_count, row) - 1
        if medium >= 0 and step.media_rows[medium] == row:
            for column in range(op.width):  # the caller's own array, which has no room to spare
                y[column] = step.media[medium * op.width + column]
            continue
        token = step.token_ids[row]
        for slab in range(slabs):
            place = address(op.table) + (token // PANEL * slabs + slab) * SLAB_BYTES[op.form]
            widen(op.form, place, address(scratch))
            for column in range(min(SLAB, op.width - slab * SLAB)):
                y[slab * SLAB + column] = scratch[column * PANEL + token % PANEL] * op.scale


@kernel
def plan_select(words: Pointer, threads: int) -> int:
    return parts(read_step(read_select(words).step).output_count, ITEM_ROWS)


@kernel
def select(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_select(words)
    step = read_step(op.step)
    for row in rows_of(item, step.output_count):
        copy(op.x + step.output_rows[row] * op.width, op.y + row * op.width, op.width)


@kernel
def add(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_add(words)
    end = min(op.rows[0], (item + 1) * ITEM_ROWS) * op.width
    for index in range(item * ITEM_ROWS * op.width, end, LANES):
        store(op.y + index, fma(load(op.other + index), op.scale, load(op.x + index)), end - index)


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


@kernel
def activation(kind: int, x: Vector) -> Vector:
    if kind == GELU:
        # The normal distribution's tail, by Abramowitz and Stegun's formula 7.1.26.
        size = larger(0.0 - x, x)
        t = 1.0 / fma(size, 0.3275911 / math.sqrt(2), 1.0)
        series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
        return larger(0.0, x) - size * (0.5 * t * series * exp(-0.5 * x * x))
    if kind == SILU:
        exponent = 0.0 - x
    elif kind == GELU_TANH:
        exponent = fma(x * x, 0.044715, 1.0) * x * (-2 * math.sqrt(2 / math.pi))
    else:
        exponent = -1.702 * x
    return x / (1.0 + exp(exponent))


@kernel
def activate(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_activate(words)
    for row in rows_of(item, op.rows[0]):
        x, y = op.x + row * op.width * (1 + op.gated), op.y + row * op.width
        for index in range(0, op.width, LANES):
            values = activation(op.activation, load(x + index))
            store(y + index, values * load(x + op.width + index) if op.gated else values, op.width - index)
