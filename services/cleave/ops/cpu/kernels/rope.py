"""What comes before attention: the heads' norms, RoPE, and writing keys and values to their pages."""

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
    reader,
    smaller,
    store,
    store_halves,
)
from cleave.ops.cpu.kernels.rows import copy, normalize, rank, read_batch, rows_of

FLOAT16_MAX = 65504.0

read_table, read_write_kv = reader(RopeTable), reader(WriteKV)


@kernel
def table(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_table(words)
    batch = read_batch(op.batch)
    for row in rows_of(item, batch.rows):
        y = op.y + row * 2 * op.pairs
        for pair in range(op.pairs):
            if address(op.angles):
                angle = op.angles[row * op.pairs + pair]
            else:
                position = batch.positions[row]
                if address(batch.rotary_positions):
                    position = batch.rotary_positions[(op.axes[pair] if address(op.axes) else 0) * batch.rows + row]
                angle = np.float32(position) * op.frequencies[pair]  # rounded to float32, as in training
            y[pair] = math.cos(np.float64(angle)) * op.scale
            y[op.pairs + pair] = math.sin(np.float64(angle)) * op.scale


@kernel
def rotate(head: Pointer, pairs: int, cos_sin: Pointer, interleaved: int) -> None:
    if interleaved:
        for pair in range(pairs):
            a, b, cos, sin = head[2 * pair], head[2 * pair + 1], cos_sin[pair], cos_sin[pairs + pair]
            head[2 * pair], head[2 * pair + 1] = a * cos - b * sin, b * cos + a * sin
        return
    for pair in range(0, pairs, LANES):
        first, second = load(head + pair), load(head + pairs + pair)
        cosines, sines = load(cos_sin + pair), load(cos_sin + pairs + pair)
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
def write_kv(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_write_kv(words)
    pages = read_pages(op.pages)
    batch, size, heads, kv_heads = read_batch(pages.batch), pages.head_size, pages.heads, pages.kv_heads
    for row in rows_of(item, batch.rows):
        sequence, position = rank(batch.starts, batch.sequences, row) - 1, np.int64(batch.positions[row])
        for head in range(heads + 2 * kv_heads):
            x = op.qkv + (row * (heads + 2 * kv_heads) + head) * size
            is_query, is_value = head < heads, head >= heads + kv_heads
            weight = op.query_norm if is_query else op.key_norm
            if address(weight) and not is_value:
                normalize(x, scratch, size, weight, 0.0, op.eps)
            else:
                copy(x, scratch, size)
            if address(op.cos_sin) and not is_value:
                rotate(scratch, size // 2, op.cos_sin + row * size, op.interleaved)
            if is_query:
                query = op.queries + (row * heads + head) * size
                for index in range(0, size, LANES):
                    store(query + index, load(scratch + index) * op.scale, size - index)
                continue
            page = page_address(pages, sequence, head - heads - (kv_heads if is_value else 0), int(position))
            slot = int(position) % PAGE
            element, pitch = (slot * size, 1) if is_value else (PAGE * size + slot, PAGE)
            scatter(scratch, size, page + element * pages.element_bytes, pitch, pages.element_bytes)
