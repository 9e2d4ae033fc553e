"""Products. Each output is one tensor core's sum over the inputs in order, so no tile size changes its bits."""

import triton.language as tl

from cleave.ops.gpu.kernels.prelude import activated, at, begin, jit, prefetch


@jit
def _add_product(sums: tl.tensor, x: tl.tensor, weights: tl.tensor, TURNED: tl.constexpr) -> tl.tensor:
    """`sums` is [rows, outputs], or [outputs, rows] when TURNED, which gives the weights the tensor core's long side."""
    high = weights.to(tl.bfloat16)
    sums = tl.dot(high, x.T, sums) if TURNED else tl.dot(x, high.T, sums)
    return sums


@jit
def _finish(
    sums: tl.tensor, scales: tl.tensor, bias: tl.tensor, lines: tl.tensor, inside: tl.tensor, TURNED: tl.constexpr
) -> tl.tensor:
    if TURNED:
        sums = sums.T
    if scales is not None:
        sums *= tl.load(scales + lines, inside, 0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + lines, inside, 0.0)[None, :]
    return sums


@jit
def _weights(
    weight: tl.tensor,
    memory: tl.tensor,
    line: tl.tensor,
    k: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    if weight is None:
        tile = tl.load(
            memory + (line + tl.arange(0, COLUMNS))[:, None].to(tl.int64) * INPUTS + (k + tl.arange(0, DEPTH))[None, :]
        )
    else:
        tile = weight.load([line, k])
    return tile


@jit
def _tile(
    x: tl.tensor,
    sources: tl.tensor,
    row: tl.tensor,
    weight: tl.tensor,
    memory: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    first_line: tl.tensor,
    column: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TURNED: tl.constexpr,
) -> tl.tensor:
    """[ROWS, COLUMNS] of the product with the matrix that begins at `first_line` of the weights.

    `x` is tiles, read from `row` on, or memory, whose rows `sources` picks. With a GATE, the matrix has OUTPUTS lines of
    gates and then as many of what they let through. An EXACT matrix has its lines and then what rounding left of them.
    """
    line = first_line + column
    sums = tl.zeros((COLUMNS, ROWS) if TURNED else (ROWS, COLUMNS), tl.float32)
    others = sums
    for k in range(0, INPUTS, DEPTH):
        if sources is None:
            inputs = x.load([row, k])
        else:
            places = k + tl.arange(0, DEPTH)[None, :]
            where = at(x, sources[:, None], places, INPUTS)
            inputs = tl.load(where) if INPUTS % DEPTH == 0 else tl.load(where, places < INPUTS, 0.0)
        sums = _add_product(sums, inputs, _weights(weight, memory, line, k, INPUTS, COLUMNS, DEPTH), TURNED)
        if GATE is not None or EXACT:
            others = _add_product(
                others, inputs, _weights(weight, memory, line + OUTPUTS, k, INPUTS, COLUMNS, DEPTH), TURNED
            )
    if EXACT:
        sums += others
    lines, inside = line + tl.arange(0, COLUMNS), column + tl.arange(0, COLUMNS) < OUTPUTS
    sums = _finish(sums, scales, bias, lines, inside, TURNED)
    if GATE is not None:
        sums = activated(sums, GATE) * _finish(others, scales, bias, lines + OUTPUTS, inside, TURNED)
    return sums


@jit
def linear(
    x: tl.tensor,
    plain: tl.tensor,
    weight: tl.tensor,
    memory: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    share: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TURNED: tl.constexpr,
    AHEAD: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """y = x times the weights, or `residual` plus `share` times that. `memory` is where the weights' tiles lie."""
    if AHEAD:  # the first inputs of its first lines come from memory while the kernel before this one ends
        lines = tl.minimum(tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), OUTPUTS - 1)
        PIECE: tl.constexpr = AHEAD // 8
        starts = memory + lines[:, None].to(tl.int64) * INPUTS + tl.arange(0, 8)[None, :] * PIECE
        prefetch(starts, PIECE * memory.dtype.element_ty.primitive_bitwidth // 8)
        if GATE is not None or EXACT:
            prefetch(starts + OUTPUTS * INPUTS, PIECE * memory.dtype.element_ty.primitive_bitwidth // 8)
    begin()
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    BAND: tl.constexpr = 16  # tiles of rows that go together, so that the L2 cache holds what they share
    down = tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=FLATTEN):
        top, within = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
        height = tl.minimum(down - top, BAND)
        row, column = (top + within % height) * ROWS, within // height * COLUMNS
        if plain is None:
            sums = _tile(
                x,
                None,
                row,
                weight,
                memory,
                scales,
                bias,
                0,
                column,
                OUTPUTS,
                INPUTS,
                GATE,
                EXACT,
                ROWS,
                COLUMNS,
                DEPTH,
                TURNED,
            )
        else:
            sums = _tile(
                plain,
                tl.minimum(row + tl.arange(0, ROWS), rows - 1),
                row,
                weight,
                memory,
                scales,
                bias,
                0,
                column,
                OUTPUTS,
                INPUTS,
                GATE,
                EXACT,
                ROWS,
                COLUMNS,
                DEPTH,
                TURNED,
            )
        row_of, column_of = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        inside = (row_of < rows) & (column_of < OUTPUTS)
        if residual is not None:
            sums = tl.fma(sums, share, tl.load(at(residual, row_of, column_of, OUTPUTS), inside).to(tl.float32))
        tl.store(at(y, row_of, column_of, OUTPUTS), sums, inside)


@jit
def grouped_linear(
    x: tl.tensor,
    choices: tl.tensor,
    groups: tl.tensor,
    weight: tl.tensor,
    memory: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TURNED: tl.constexpr,
) -> None:
    """Row c of y is row c // PER_ROW of x times the expert of choice c. `experts.group` makes `choices` and `groups`."""
    begin()
    group, column = tl.program_id(1), tl.program_id(0) * COLUMNS
    expert = tl.load(groups + group)
    mine = tl.load(choices + group * ROWS + tl.arange(0, ROWS))
    if expert >= 0:
        first = expert * (OUTPUTS if GATE is None else 2 * OUTPUTS)
        sources = tl.maximum(mine, 0) // PER_ROW
        sums = _tile(
            x,
            sources,
            0,
            weight,
            memory,
            scales,
            None,
            first,
            column,
            OUTPUTS,
            INPUTS,
            GATE,
            False,
            ROWS,
            COLUMNS,
            DEPTH,
            TURNED,
        )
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
    """A checkpoint's matrix as products read it: bfloat16, or with `scales` 8-bit levels and a scale for each line.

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
