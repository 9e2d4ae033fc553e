"""MoE routing and combine. Choice c is the (c % TOP_K)-th expert of row c // TOP_K, or -1 for none."""

import triton.language as tl

from cleave.ops.gpu.kernels.prelude import at, begin, jit
from cleave.ops.gpu.kernels.rows import places, token_of


@jit
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    serves: tl.tensor,
    tokens: tl.tensor,
    drawn: tl.tensor,
    live: tl.tensor,
    chosen: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    PADDED_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Rows past the number in `live` only fill the step, and must not have experts fetched for them."""
    begin()
    row, expert, inside = places(rows, WIDTH, ROWS, COLUMNS)
    scores = tl.load(at(logits, row, expert, WIDTH), inside, float("-inf"))
    served = row < (rows if live is None else tl.load(live))
    if serves is not None:
        served &= tl.load(serves + tl.maximum(token_of(tokens, drawn, row, served), 0), served, 0.0) != 0
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    weights /= tl.sum(weights, 1, keep_dims=True)
    ranking = weights if bias is None else weights + tl.load(bias + expert, expert < WIDTH, 0.0)
    ranking = tl.where(inside, tl.where(ranking == ranking, ranking, 0.0), float("-inf"))
    rank = tl.arange(0, PADDED_K)[None, :]
    experts, parts = tl.zeros((ROWS, PADDED_K), tl.int32), tl.zeros((ROWS, PADDED_K), tl.float32)
    for index in tl.static_range(TOP_K):
        best = tl.min(tl.where(ranking == tl.max(ranking, 1, keep_dims=True), expert, COLUMNS), 1, keep_dims=True)
        experts = tl.where(rank == index, best, experts)
        parts = tl.where(rank == index, tl.sum(tl.where(expert == best, weights, 0.0), 1, keep_dims=True), parts)
        ranking = tl.where(expert == best, float("-inf"), ranking)
    if NORMALIZE:
        parts /= tl.sum(parts, 1, keep_dims=True)
    tl.store(chosen + row * TOP_K + rank, tl.where(served, experts, -1), (row < rows) & (rank < TOP_K))
    tl.store(scales + row * TOP_K + rank, parts, (row < rows) & (rank < TOP_K))


@jit
def group(
    chosen: tl.tensor,
    choices: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    group_count: tl.tensor,
    first_expert: tl.tensor,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Sorts `choices` into groups of ROWS that share an expert, which `groups` names; -1 fills up both.

    There is a program for each expert that is held here.
    """
    begin()
    me, held, lane = tl.program_id(0), tl.num_programs(0), tl.arange(0, CHUNK)
    counts, expert = tl.zeros((PADDED,), tl.int32), tl.arange(0, PADDED)
    for start in range(0, count, CHUNK):
        experts = tl.load(chosen + start + lane, start + lane < count, -1) - first_expert
        counts += tl.histogram(experts, PADDED, (experts >= 0) & (experts < held))
    sizes = tl.cdiv(counts, ROWS)
    first, mine = tl.sum(tl.where(expert < me, sizes, 0)), tl.sum(tl.where(expert == me, sizes, 0))
    stop = tl.where(me == held - 1, group_count, first + mine)
    for start in range(first, stop, CHUNK):
        tl.store(groups + start + lane, tl.where(start + lane < first + mine, me, -1), start + lane < stop)
    filled = first * ROWS
    for start in range(0, count, CHUNK):
        hits = (tl.load(chosen + start + lane, start + lane < count, -1) - first_expert == me).to(tl.int32)
        tl.store(choices + filled + tl.cumsum(hits) - 1, start + lane, hits != 0)
        filled += tl.sum(hits)
    rest = filled + tl.arange(0, ROWS)
    tl.store(choices + rest, -1, rest < (first + mine) * ROWS)


@jit
def combine(
    outputs: tl.tensor,
    chosen: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums each row's experts in the router's order."""
    begin()
    row, column, inside = places(rows, WIDTH, ROWS, COLUMNS)
    total, served = tl.zeros((ROWS, COLUMNS), tl.float32), tl.load(chosen + row * TOP_K, row < rows, -1) >= 0
    for index in tl.static_range(TOP_K):
        output = tl.load(at(outputs, row * TOP_K + index, column, WIDTH), inside).to(tl.float32)
        total = tl.fma(output, tl.load(scales + row * TOP_K + index, row < rows), total)
    tl.store(at(y, row, column, WIDTH), tl.where(served, total, 0.0), inside)
