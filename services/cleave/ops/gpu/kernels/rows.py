"""Kernels that work on each row alone. A program takes ROWS rows, a number that depends on their width only."""

import triton.language as tl

from cleave.ops.gpu.kernels.prelude import at, begin, evaluate, jit


@jit
def places(rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@jit
def token_of(tokens: tl.tensor, drawn: tl.tensor, row: tl.tensor, inside: tl.tensor) -> tl.tensor:
    token = tl.load(tokens + row, inside, 0)
    return tl.where(token < 0, tl.load(drawn - 1 - token, token < 0, 0), token)


@jit
def embed(
    tokens: tl.tensor,
    drawn: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    media_of: tl.tensor,
    media: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    vocabulary: tl.tensor,
    scale: tl.tensor,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    begin()
    row, column, inside = places(rows, WIDTH, ROWS, COLUMNS)
    # What was sampled for a request that failed need not be a token.
    token = tl.minimum(tl.maximum(token_of(tokens, drawn, row, row < rows), 0), vocabulary - 1).to(tl.int64)
    x = tl.load(table + token * PITCH + column, inside).to(tl.float32)
    if scales is not None:
        x *= tl.load(scales + token)
    x *= scale
    if media is not None:
        source = tl.load(media_of + row, row < rows, -1)
        x = tl.where(source >= 0, tl.load(at(media, source, column, WIDTH), inside & (source >= 0)), x)
    tl.store(at(y, row, column, WIDTH), x, inside)


@jit
def select(
    x: tl.tensor,
    sources: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Without `sources`, a copy in the type of `y`."""
    begin()
    row, column, inside = places(rows, WIDTH, ROWS, COLUMNS)
    source = row if sources is None else tl.load(sources + row, row < rows, 0)
    tl.store(at(y, row, column, WIDTH), tl.load(at(x, source, column, WIDTH), inside), inside)


@jit
def join(
    shards: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    SHARD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Lays the ranks' `shards` [ranks, rows, SHARD] side by side."""
    begin()
    row, column, inside = places(rows, WIDTH, ROWS, COLUMNS)
    source = at(shards, column // SHARD * rows + row, column % SHARD, SHARD)
    tl.store(at(y, row, column, WIDTH), tl.load(source, inside), inside)


@jit
def clear(y: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    begin()
    row, column, inside = places(rows, WIDTH, ROWS, COLUMNS)
    tl.store(at(y, row, column, WIDTH), 0.0, inside)


@jit
def elementwise(
    x: tl.tensor,
    other: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    scalar: tl.tensor,
    FUNCTION: tl.constexpr,
    HALVES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    begin()
    row, column, inside = places(rows, WIDTH, ROWS, COLUMNS)
    source = at(x, row, column, 2 * WIDTH if HALVES else WIDTH)
    if HALVES:
        second = tl.load(source + WIDTH, inside).to(tl.float32)
    elif other is not None:
        second = tl.load(at(other, row, column, WIDTH), inside).to(tl.float32)
    else:
        second = tl.full((ROWS, COLUMNS), 1.0, tl.float32)
    result = evaluate(FUNCTION, tl.load(source, inside).to(tl.float32), second, scalar)
    tl.store(at(y, row, column, WIDTH), result, inside)


@jit
def norm(
    x: tl.tensor,
    addend: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An RMS norm, or with a `bias` a layer norm. Unless `scale` is 0, of x + scale * addend, also kept in `total`.

    That choice is made as it runs, since two compilations might sum the squares in two orders.
    """
    begin()
    row, column, inside = places(rows, WIDTH, ROWS, COLUMNS)
    values = tl.load(at(x, row, column, WIDTH), inside, 0.0)
    weights = tl.load(weight + column, column < WIDTH)
    adds = inside & (scale != 0)
    values = tl.fma(tl.load(at(addend, row, column, WIDTH), adds, 0.0), scale, values)
    tl.store(at(total, row, column, WIDTH), values, adds)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps) * weights
    if bias is not None:
        values += tl.load(bias + column, column < WIDTH)
    tl.store(at(y, row, column, WIDTH), values, inside)
