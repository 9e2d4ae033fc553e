"""What comes before attention: norming and rotating heads, and writing keys and values to their pages."""

import math

import numpy as np

from cleave.ops.cpu.instructions import LANES, PAGE, RopeTable, WriteKV
from cleave.ops.cpu.kernels.attention import page_address, read_pages
from cleave.ops.cpu.kernels.language import (
    Pointer,
    address,
    floats_at,
    halves_at,
    kernel,
    larger,
    load,
    parts,
    reader,
    smaller,
    store,
    store_halves,
)
from cleave.ops.cpu.kernels.rows import ITEM_ROWS, copy, normalize, rank, read_step, rows_of

FLOAT16_MAX = 65504.0

read_turn, read_store = reader(RopeTable), reader(WriteKV)


@kernel
def turn(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_turn(words)
    step = read_step(op.step)
    for row in rows_of(item, step.rows):
        y = op.y + row * 2 * op.pairs
        for pair in range(op.pairs):
            if address(op.angles):
                angle = op.angles[row * op.pairs + pair]
            else:
                position = step.positions[row]
                if address(step.rotary_positions):
                    position = step.rotary_positions[(op.axes[pair] if address(op.axes) else 0) * step.rows + row]
                angle = np.float32(position) * op.frequencies[pair]  # rounded to float32, as in training
            y[pair] = math.cos(np.float64(angle)) * op.scale
            y[op.pairs + pair] = math.sin(np.float64(angle)) * op.scale


@kernel
def rotate(head: Pointer, pairs: int, turns: Pointer, interleaved: int) -> None:
    if interleaved:
        for pair in range(pairs):
            a, b, cos, sin = head[2 * pair], head[2 * pair + 1], turns[pair], turns[pairs + pair]
            head[2 * pair], head[2 * pair + 1] = a * cos - b * sin, b * cos + a * sin
        return
    for pair in range(0, pairs, LANES):
        first, second = load(head + pair), load(head + pairs + pair)
        cosines, sines = load(turns + pair), load(turns + pairs + pair)
        store(head + pair, first * cosines - second * sines, pairs - pair)
        store(head + pairs + pair, second * cosines + first * sines, pairs - pair)


@kernel
def scatter(head: Pointer, size: int, place: int, pitch: int, element_bytes: int) -> None:
    """Writes every `pitch`th element. Halves are always finite, NaN included: a masked value must add nothing."""
    if element_bytes == 4:
        for index in range(size):
            floats_at(place)[index * pitch] = head[index]
        return
    for index in range(0, size, LANES):
        store_halves(address(head) + 2 * index, smaller(larger(load(head + index), -FLOAT16_MAX), FLOAT16_MAX))
    for index in range(size):
        halves_at(place)[index * pitch] = halves_at(address(head))[index]


@kernel
def plan_store(words: Pointer, threads: int) -> int:
    return parts(read_step(read_pages(read_store(words).pages).step).rows, ITEM_ROWS)


@kernel
def store_heads(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_store(words)
    pages = read_pages(op.pages)
    step, size, heads, kv_heads = read_step(pages.step), pages.head_size, pages.heads, pages.kv_heads
    for row in rows_of(item, step.rows):
        sequence, position = rank(step.starts, step.sequences, row) - 1, np.int64(step.positions[row])
        for head in range(heads + 2 * kv_heads):
            x = op.qkv + (row * (heads + 2 * kv_heads) + head) * size
            is_query, is_value = head < heads, head >= heads + kv_heads
            weight = op.query_norm if is_query else op.key_norm
            if address(weight) and not is_value:
                normalize(x, scratch, size, weight, 0.0, op.eps)
            else:
                copy(x, scratch, size)
            if address(op.turns) and not is_value:
                rotate(scratch, size // 2, op.turns + row * size, op.interleaved)
            if is_query:
                query = op.queries + (row * heads + head) * size
                for index in range(0, size, LANES):
                    store(query + index, load(scratch + index) * op.scale, size - index)
                continue
            page = page_address(pages, sequence, head - heads - (kv_heads if is_value else 0), int(position))
            slot = int(position) % PAGE
            element, pitch = (slot * size, 1) if is_value else (PAGE * size + slot, PAGE)
            scatter(scratch, size, page + element * pages.element_bytes, pitch, pages.element_bytes)
