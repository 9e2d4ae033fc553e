"""What comes before attention: the heads' norms, RoPE, and the write to the KV cache."""

import triton.language as tl

from cleave.ops.gpu.kernels.prelude import at, begin, jit


@jit
def rope_table(
    positions: tl.tensor,
    axes: tl.tensor,
    frequencies: tl.tensor,
    angles: tl.tensor,
    cos_sin: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A row of `cos_sin` is the cosines and then the sines of the row's `angles`, or of its positions [rows, 3]."""
    begin()
    row, pair = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (pair < PAIRS)
    if angles is None:
        position = tl.load(positions + 3 * row + tl.load(axes + pair, pair < PAIRS, 0), inside, 0)
        angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
    else:
        angle = tl.load(at(angles, row, pair, PAIRS), inside, 0.0)
    tl.store(at(cos_sin, row, pair, 2 * PAIRS), tl.cos(angle) * scale, inside)
    tl.store(at(cos_sin, row, PAIRS + pair, 2 * PAIRS), tl.sin(angle) * scale, inside)


@jit
def _put_heads(
    source: tl.tensor,
    target: tl.tensor,
    present: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    cos_sin: tl.tensor,
    row: tl.tensor,
    INTERLEAVED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Norms and rotates the heads at the addresses in the column `source`, and writes them in float16."""
    HALF: tl.constexpr = SIZE // 2
    place = tl.arange(0, PADDED)[None, :]
    inside = present & (place < SIZE)
    x = tl.load(source + place, inside, 0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
        x = x * factor * tl.load(weight + place, place < SIZE, 0.0)
    if cos_sin is not None:
        if INTERLEAVED:
            first, pair, other = place % 2 == 0, place // 2, place ^ 1
        else:
            first, pair, other = place < HALF, place % HALF, (place + HALF) % SIZE
        partner = tl.load(source + other, inside, 0.0).to(tl.float32)
        if weight is not None:
            partner = partner * factor * tl.load(weight + other, place < SIZE, 0.0)
        where = at(cos_sin, row, pair, SIZE)
        cos, sin = tl.load(where, inside, 0.0), tl.load(where + HALF, inside, 0.0)
        x = tl.fma(partner, tl.where(first, -sin, sin), x * cos)
    tl.store(target + place, tl.clamp(x, -65504.0, 65504.0, tl.PropagateNan.ALL), inside)


@jit
def write_kv(
    qkv: tl.tensor,
    slots: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_PITCH: tl.constexpr,
    LINES: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A program takes LINES heads: of queries, or in the last programs of keys and values.

    A row's slot is its block times BLOCK plus its place there, or -1 in a row that only fills the step.
    """
    begin()
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    program, for_queries = tl.program_id(0), tl.cdiv(rows * HEADS, LINES)
    if program < for_queries:
        line = program * LINES + tl.arange(0, LINES)[:, None]
        row, column = line // HEADS, line % HEADS * SIZE
        source, target = at(qkv, row, column, WIDTH), at(queries, row, column, HEADS * SIZE)
        _put_heads(source, target, row < rows, query_norm, eps, cos_sin, row, INTERLEAVED, SIZE, PADDED)
    else:
        line = (program - for_queries) // 2 * LINES + tl.arange(0, LINES)[:, None]
        row, head = line // KV_HEADS, line % KV_HEADS
        slot, source = tl.load(slots + row, row < rows, -1), at(qkv, row, (HEADS + head) * SIZE, WIDTH)
        target = cache + (slot // BLOCK).to(tl.int64) * BLOCK_PITCH + (2 * head * BLOCK + slot % BLOCK) * SIZE
        if (program - for_queries) % 2 == 0:
            _put_heads(source, target, slot >= 0, key_norm, eps, cos_sin, row, INTERLEAVED, SIZE, PADDED)
        else:
            _put_heads(
                source + KV_HEADS * SIZE, target + BLOCK * SIZE, slot >= 0, None, eps, None, row, False, SIZE, PADDED
            )
