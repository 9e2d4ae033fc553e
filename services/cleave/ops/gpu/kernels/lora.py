"""LoRA's two thin matmuls. Each tile of rows brings its adapter's address, so one graph serves every mix of them.

A plan is the number of tiles, then for each its first row, its rows, and the two halves of that address.
`cleave.ops.gpu.lora` lays an adapter out.
"""

import triton.language as tl

from cleave.ops.gpu.kernels.prelude import at, begin, jit


@jit
def _tile(plan: tl.tensor, index: tl.tensor, layer: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its 16 rows and which of them count; its adapter's numbers, its words, and those of the layer."""
    tile, within = plan + 1 + 4 * index, tl.arange(0, 16)[:, None]
    address = (tl.load(tile + 3).to(tl.int64) << 32) | (tl.load(tile + 2).to(tl.int64) & 0xFFFFFFFF)
    numbers, words = address.to(tl.pointer_type(tl.bfloat16)), address.to(tl.pointer_type(tl.int32))
    return tl.load(tile) + within, within < tl.load(tile + 1), tl.multiple_of(numbers, 16), words, words + 4 * layer


@jit
def shrink(
    x: tl.tensor,
    plan: tl.tensor,
    hidden: tl.tensor,
    layer: tl.tensor,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """hidden [rows, SPLITS, RANK] = x a', with a sum for each SHARE of the inputs."""
    begin()
    PITCH: tl.constexpr = (INPUTS + 15) // 16 * 16
    group, split = tl.program_id(1), tl.program_id(2)
    rank = 16 * group + tl.arange(0, 16)
    for index in range(tl.program_id(0), tl.load(plan), tl.num_programs(0)):
        row, own, numbers, _, record = _tile(plan, index, layer)
        if group < tl.load(record):
            a = numbers + 16 * tl.load(record + 1).to(tl.int64) + rank[:, None] * PITCH
            sums = tl.zeros((16, 16), tl.float32)
            for k in range(0, SHARE, DEPTH):
                place = split * SHARE + k + tl.arange(0, DEPTH)[None, :]
                inputs = tl.load(at(x, row, place, INPUTS), own & (place < INPUTS), 0.0)
                sums = tl.dot(inputs, tl.load(a + place, place < PITCH, 0.0).T, sums)
            tl.store(at(hidden, row, split * RANK + rank[None, :], SPLITS * RANK), sums, own)


@jit
def expand(
    hidden: tl.tensor,
    plan: tl.tensor,
    y: tl.tensor,
    layer: tl.tensor,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y += hidden b'"""
    begin()
    start, sixteen = tl.program_id(1) * COLUMNS, tl.arange(0, 16)[None, :]
    column = start + tl.arange(0, COLUMNS)
    for index in range(tl.program_id(0), tl.load(plan), tl.num_programs(0)):
        row, own, numbers, words, record = _tile(plan, index, layer)
        for number in range(tl.load(record + 2)):
            update = words + tl.load(record + 3) + 5 * number
            first, outputs = tl.load(update), tl.load(update + 1)
            if (first < start + COLUMNS) & (start < first + outputs):
                first_rank, rank = tl.load(update + 2), tl.load(update + 3)
                updated = (column >= first) & (column < first + outputs)
                b = numbers + 16 * (tl.load(update + 4).to(tl.int64) + (column[:, None] - first) * (rank // 16))
                sums = tl.zeros((16, COLUMNS), tl.float32)
                for k in range(0, rank, 16):
                    shares = at(hidden, row, first_rank + k + sixteen, SPLITS * RANK)
                    total = tl.load(shares, own, 0.0)
                    for split in tl.static_range(1, SPLITS):
                        total += tl.load(shares + split * RANK, own, 0.0)
                    sums = tl.dot(total.to(tl.bfloat16), tl.load(b + k + sixteen, updated[:, None], 0.0).T, sums)
                target, inside = at(y, row, column[None, :], OUTPUTS), own & updated[None, :]
                tl.store(target, tl.fma(tl.load(target, inside), 1.0, sums), inside)
