"""LoRA's two thin matmuls. Each tile of rows brings its own adapter, so one program serves every mix of them."""

from cleave.ops.cpu.instructions import LANES, Expand, ExpertLora, LoraLayer, LoraUpdate, Shrink
from cleave.ops.cpu.kernels.language import (
    Pointer,
    address,
    fma,
    kernel,
    load,
    parts,
    prefetch,
    reader,
    splat,
    store,
    words_at,
)
from cleave.ops.cpu.kernels.rows import read_batch

LAYER_WORDS, UPDATE_WORDS = len(LoraLayer._fields), len(LoraUpdate._fields)
HEIGHT = 4  # rows whose sums stay in registers
SPAN = 512  # outputs in an item
FETCH_DISTANCE = 2048  # bytes

read_shrink, read_expand, read_experts = reader(Shrink), reader(Expand), reader(ExpertLora)
read_layer, read_update = reader(LoraLayer), reader(LoraUpdate)


@kernel
def add_products(
    x: Pointer, x_pitch: int, rows: int, weights: Pointer, depth: int, y: Pointer, y_pitch: int, columns: int
) -> None:
    """y [rows, columns] += x [rows, depth] times weights [depth, LANES]. Short of HEIGHT rows, the last repeats."""
    second, third, fourth = min(1, rows - 1), min(2, rows - 1), min(3, rows - 1)
    x1, x2, x3 = x + second * x_pitch, x + third * x_pitch, x + fourth * x_pitch
    y1, y2, y3 = y + second * y_pitch, y + third * y_pitch, y + fourth * y_pitch
    s0, s1, s2, s3 = load(y), load(y1), load(y2), load(y3)
    for k in range(depth):
        prefetch(address(weights + k * LANES) + FETCH_DISTANCE)
        w = load(weights + k * LANES)
        s0, s1, s2, s3 = fma(w, x[k], s0), fma(w, x1[k], s1), fma(w, x2[k], s2), fma(w, x3[k], s3)
    store(y, s0, columns)
    store(y1, s1, columns)
    store(y2, s2, columns)
    store(y3, s3, columns)


@kernel
def plan_shrink(words: Pointer, threads: int) -> int:
    op = read_shrink(words)
    return read_batch(op.batch).lora_tiles * (op.rank // LANES)


@kernel
def shrink(words: Pointer, item: int, scratch: Pointer) -> None:
    """One tile times one group of ranks."""
    op = read_shrink(words)
    tile, group = read_batch(op.batch).lora_plan + 3 * (item // (op.rank // LANES)), item % (op.rank // LANES)
    layer, end = read_layer(words_at(tile[2]) + op.layer * LAYER_WORDS), tile[0] + tile[1]
    if group >= layer.groups:
        return
    a, hidden = layer.a + group * op.inputs * LANES, op.hidden + group * LANES
    for row in range(tile[0], end):
        store(hidden + row * op.rank, splat(0), LANES)
    for row in range(tile[0], end, HEIGHT):
        add_products(op.x + row * op.inputs, op.inputs, end - row, a, op.inputs, hidden + row * op.rank, op.rank, LANES)


@kernel
def plan_expand(words: Pointer, threads: int) -> int:
    op = read_expand(words)
    return read_batch(op.batch).lora_tiles * parts(op.width, SPAN)


@kernel
def expand(words: Pointer, item: int, scratch: Pointer) -> None:
    """One tile, and those vectors of each update's outputs that begin in one span."""
    op = read_expand(words)
    spans = parts(op.width, SPAN)
    tile, start = read_batch(op.batch).lora_plan + 3 * (item // spans), item % spans * SPAN
    layer, end = read_layer(words_at(tile[2]) + op.layer * LAYER_WORDS), tile[0] + tile[1]
    for index in range(layer.updates):
        update = read_update(layer.each + index * UPDATE_WORDS)
        first = parts(max(0, start - update.first_output), LANES) * LANES
        for row in range(tile[0], end, HEIGHT):
            hidden, y = op.hidden + row * op.rank + update.first_rank, op.y + row * op.width + update.first_output
            for output in range(first, min(update.outputs, start + SPAN - update.first_output), LANES):
                b, columns = update.b + output * update.rank, update.outputs - output
                add_products(hidden, op.rank, end - row, b, update.rank, y + output, op.width, columns)


@kernel
def plan_experts(words: Pointer, threads: int) -> int:
    op = read_experts(words)
    return read_batch(op.batch).lora_tiles * op.top_k


@kernel
def update_experts(words: Pointer, item: int, scratch: Pointer) -> None:
    """One choice of each of a tile's rows, through both matmuls. They seldom share an expert, so each goes alone."""
    op = read_experts(words)
    tile, ends = read_batch(op.batch).lora_plan + 3 * (item // op.top_k), op.ends + op.first
    first_slot = op.ends[op.first - 1] if op.first else 0
    for row in range(tile[0], tile[0] + tile[1]):
        slot, expert = op.slots[row * op.top_k + item % op.top_k], 0
        if not first_slot <= slot < ends[op.experts - 1]:
            continue
        while ends[expert] <= slot:
            expert += 1
        layer = read_layer(words_at(tile[2]) + (op.layer + expert) * LAYER_WORDS)
        x, y = op.x + (row if op.routed else slot - first_slot) * op.inputs, op.y + (slot - first_slot) * op.width
        for rank in range(0, layer.groups * LANES, LANES):
            store(scratch + rank, splat(0), LANES)
            add_products(x, 0, 1, layer.a + rank * op.inputs, op.inputs, scratch + rank, 0, LANES)
        for index in range(layer.updates):
            update = read_update(layer.each + index * UPDATE_WORDS)
            for output in range(0, update.outputs, LANES):
                b, target = update.b + output * update.rank, y + update.first_output + output
                add_products(scratch + update.first_rank, 0, 1, b, update.rank, target, 0, update.outputs - output)
