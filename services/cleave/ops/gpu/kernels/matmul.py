"""Matmuls. Each output is one tensor core's sum over the inputs in order, so no tile size changes its bits.

A matrix comes as a pointer, and also as tiles where the GPU has an engine that copies them.
"""

import triton.language as tl

from cleave.ops.gpu.kernels.prelude import at, begin, evaluate, jit


@jit
def _load(
    tiles: tl.tensor, first: tl.tensor, starts: tl.tensor, k: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """DEPTH inputs of the lines from `first` on, or without `tiles`, of those at the addresses `starts`."""
    place = k + tl.arange(0, DEPTH)[None, :]
    if tiles is not None:
        tile = tiles.load([first, k])
    elif INPUTS % DEPTH == 0:
        tile = tl.load(starts[:, None] + place)
    else:
        tile = tl.load(starts[:, None] + place, place < INPUTS, 0)
    return tile.to(tl.bfloat16)


@jit
def _accumulate(sums: tl.tensor, x: tl.tensor, weights: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """`sums` is [rows, outputs], or when TRANSPOSED [outputs, rows]: the weights take the tensor core's long side."""
    return tl.dot(weights, x.T, sums) if TRANSPOSED else tl.dot(x, weights.T, sums)


@jit
def _plus(sums: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """Where one tile takes all the inputs, the compiler would start the matmul from what a plain + adds after it."""
    return tl.fma(addend, 1.0, sums)


@jit
def _finish(
    sums: tl.tensor, scales: tl.tensor, bias: tl.tensor, lines: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    if TRANSPOSED:
        sums = sums.T
    if scales is not None:
        sums *= tl.load(scales + lines)[None, :]
    if bias is not None:
        sums = _plus(sums, tl.load(bias + lines)[None, :])
    return sums


@jit
def _tile(
    x: tl.tensor,
    x_tiles: tl.tensor,
    row: tl.tensor,
    sources: tl.tensor,
    weight: tl.tensor,
    weight_tiles: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    first_line: tl.tensor,
    column: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    GATE: tl.constexpr,
    EXACT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """The rows `sources` of x times COLUMNS lines of the matrix that begins at `first_line` of the weights.

    With a GATE, the matrix has OUTPUTS lines of gates and then as many of what they let through. An EXACT matrix has
    its lines and then what rounding left of them.
    """
    ROWS: tl.constexpr = sources.shape[0]
    line, lines = first_line + column, first_line + tl.minimum(column + tl.arange(0, COLUMNS), OUTPUTS - 1)
    x_starts, starts = at(x, sources, 0, INPUTS), weight + lines.to(tl.int64) * PITCH
    sums = tl.zeros((COLUMNS, ROWS) if TRANSPOSED else (ROWS, COLUMNS), tl.float32)
    others = sums
    for k in range(0, INPUTS, DEPTH):
        inputs = _load(x_tiles, row, x_starts, k, INPUTS, DEPTH)
        sums = _accumulate(sums, inputs, _load(weight_tiles, line, starts, k, INPUTS, DEPTH), TRANSPOSED)
        if GATE is not None or EXACT:
            further = _load(weight_tiles, line + OUTPUTS, starts + OUTPUTS * PITCH, k, INPUTS, DEPTH)
            others = _accumulate(others, inputs, further, TRANSPOSED)
    if EXACT:
        sums = _plus(sums, others)
    sums = _finish(sums, scales, bias, lines, TRANSPOSED)
    if GATE is not None:
        sums = evaluate(GATE, sums, _finish(others, scales, bias, lines + OUTPUTS, TRANSPOSED), 1.0)
    return sums


@jit
def linear(
    x: tl.tensor,
    x_tiles: tl.tensor,
    weight: tl.tensor,
    weight_tiles: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    factor: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    GATE: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """y = x times the weights, or `residual` plus `factor` times that."""
    begin()
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    BAND: tl.constexpr = 16  # tiles of rows that go together, so that the L2 cache holds what they share
    tile, down = tl.program_id(0), tl.cdiv(rows, ROWS)
    top, within = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
    height = tl.minimum(down - top, BAND)
    row, column = (top + within % height) * ROWS, within // height * COLUMNS
    sources = tl.minimum(row + tl.arange(0, ROWS), rows - 1)
    sums = _tile(
        x, x_tiles, row, sources, weight, weight_tiles, scales, bias, 0, column,
        OUTPUTS, INPUTS, PITCH, GATE, EXACT, COLUMNS, DEPTH, TRANSPOSED,
    )  # fmt: skip
    row_of, column_of = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    inside = (row_of < rows) & (column_of < OUTPUTS)
    if residual is not None:
        sums = tl.fma(sums, factor, tl.load(at(residual, row_of, column_of, OUTPUTS), inside).to(tl.float32))
    tl.store(at(y, row_of, column_of, OUTPUTS), sums, inside)


@jit
def grouped_linear(
    x: tl.tensor,
    choices: tl.tensor,
    groups: tl.tensor,
    weight: tl.tensor,
    weight_tiles: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Row c of y is row c // PER_ROW of x times choice c's expert. `moe.group` makes `choices` and `groups`."""
    begin()
    group, column = tl.program_id(1), tl.program_id(0) * COLUMNS
    expert = tl.load(groups + group)
    mine = tl.load(choices + group * ROWS + tl.arange(0, ROWS))
    if expert >= 0:
        first, sources = expert * (OUTPUTS if GATE is None else 2 * OUTPUTS), tl.maximum(mine, 0) // PER_ROW
        sums = _tile(
            x, None, 0, sources, weight, weight_tiles, scales, None, first, column,
            OUTPUTS, INPUTS, PITCH, GATE, False, COLUMNS, DEPTH, TRANSPOSED,
        )  # fmt: skip
        column_of = column + tl.arange(0, COLUMNS)[None, :]
        tl.store(at(y, mine[:, None], column_of, OUTPUTS), sums, (mine[:, None] >= 0) & (column_of < OUTPUTS))


@jit
def pack(
    source: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    lines: tl.tensor,
    INPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    REST: tl.constexpr,
    LINES: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A checkpoint's matrix as matmuls read it: bfloat16, or with `scales` 8-bit levels and a scale for each line.

    What rounding to bfloat16 leaves of a line goes REST lines further on.
    """
    begin()
    line, column = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, PADDED)[None, :]
    inside = (line < lines) & (column < INPUTS)
    weights = tl.load(source + line * INPUTS + column, inside, 0.0).to(tl.float32)
    if scales is not None:
        scale = tl.max(tl.abs(weights), 1, keep_dims=True) / 127
        tl.store(scales + first + line, scale, line < lines)
        weights = tl.floor(weights / tl.where(scale > 0, scale, 1.0) + 0.5)
    tl.store(target + (first + line) * PITCH + column, weights, inside)
    if REST is not None:
        tl.store(
            target + (REST + first + line) * PITCH + column, weights - weights.to(tl.bfloat16).to(tl.float32), inside
        )
