"""LoRA's two thin matmuls. Each tile of rows brings its adapter's address, so one graph serves every mix of them.

A plan is the number of tiles, then for each its first row, its rows, and the two halves of that address.
For experts a tile has one row, and stands for each of its TOP_K choices in turn, whose layers go by `chosen`.
`cleave.ops.gpu.lora` lays an adapter out.
"""

import triton.language as tl

from cleave.ops.gpu.kernels.prelude import at, begin, jit


@jit
def _tile(
    plan: tl.tensor,
    chosen: tl.tensor,
    index: tl.tensor,
    layer: tl.tensor,
    first_expert: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Its 16 rows and which of them count; its adapter's numbers, its words, and those of the layer."""
    tile, within = plan + 1 + 4 * (index // TOP_K), tl.arange(0, 16)[:, None]
    address = (tl.load(tile + 3).to(tl.int64) << 32) | (tl.load(tile + 2).to(tl.int64) & 0xFFFFFFFF)
    numbers, words = address.to(tl.pointer_type(tl.bfloat16)), address.to(tl.pointer_type(tl.int32))
    first, rows, record = tl.load(tile) * TOP_K + index % TOP_K, tl.load(tile + 1), words + 4 * layer
    if chosen is not None:
        expert = tl.load(chosen + first) - first_expert
        held = (expert >= 0) & (expert < experts)
        rows, record = tl.where(held, rows, 0), record + 4 * tl.where(held, expert, 0)
    return first + within, within < rows, tl.multiple_of(numbers, 16), words, record


@jit
def shrink(
    x: tl.tensor,
    plan: tl.tensor,
    hidden: tl.tensor,
    layer: tl.tensor,
    chosen: tl.tensor,
    first_expert: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    PER_ROW: tl.constexpr,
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
    for index in range(tl.program_id(0), tl.load(plan) * TOP_K, tl.num_programs(0)):
        row, own, numbers, _, record = _tile(plan, chosen, index, layer, first_expert, experts, TOP_K)
        if group < tl.load(record):
            a = numbers + 16 * tl.load(record + 1).to(tl.int64) + rank[:, None] * PITCH
            sums = tl.zeros((16, 16), tl.float32)
            for k in range(0, SHARE, DEPTH):
                place = split * SHARE + k + tl.arange(0, DEPTH)[None, :]
                inputs = tl.load(at(x, row // PER_ROW, place, INPUTS), own & (place < INPUTS), 0.0)
                sums = tl.dot(inputs, tl.load(a + place, place < PITCH, 0.0).T, sums)
            tl.store(at(hidden, row, split * RANK + rank[None, :], SPLITS * RANK), sums, own)


@jit
def expand(
    hidden: tl.tensor,
    plan: tl.tensor,
    y: tl.tensor,
    layer: tl.tensor,
    chosen: tl.tensor,
    first_expert: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y += hidden b'"""
    begin()
    start, sixteen = tl.program_id(1) * COLUMNS, tl.arange(0, 16)[None, :]
    column = start + tl.arange(0, COLUMNS)
    for index in range(tl.program_id(0), tl.load(plan) * TOP_K, tl.num_programs(0)):
        row, own, numbers, words, record = _tile(plan, chosen, index, layer, first_expert, experts, TOP_K)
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
