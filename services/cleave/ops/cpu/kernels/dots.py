"""Matmuls with quantized weights, in integers.

A row's SLAB inputs are rounded to bytes that share a scale. Their dot product with a slab's levels is exact, so every
CPU gets the same number, whichever instructions it has. It is scaled and added to the sum in float32, slab by slab.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from cleave.ops.cpu.instructions import INT4, INT8, LANES, PANEL, SLAB, SLAB_BYTES
from cleave.ops.cpu.kernels.code import LINE, Code, family
from cleave.ops.cpu.kernels.language import (
    F32,
    FLOATS,
    I32,
    I64,
    INT,
    VECTOR,
    VOID,
    broadcast,
    call,
    constant,
    fold,
    fused,
    larger,
    native,
    primitive,
    shuffle,
)
from cleave.ops.cpu.targets import Target

I8, I16 = ir.IntType(8), ir.IntType(16)
QUAD = 4  # inputs whose levels share a word
MIDDLE = 128  # the level of an 8-bit weight of zero

# Rounded inputs are SLAB signed bytes and then these words: their scale, the sum of their values as a float, and
# their dot product with levels that are all -MIDDLE.
SCALE, SUM, BIAS, ROUNDED_WORDS = range(SLAB // 4, SLAB // 4 + 4)

dot_tile = native("dot_tile", VOID, *[INT] * 11)


@primitive(VOID, FLOATS, VECTOR, VECTOR)
def round_slab(builder: Any, y: Any, low: Any, high: Any) -> None:
    """The sizes of two neighbours add up to at most 128, so that x86's sums of two products never saturate."""
    x = shuffle(builder, low, high, range(SLAB))
    sizes = call(builder, f"llvm.fabs.v{SLAB}f32", x.type, x)
    pairs = builder.fadd(*(shuffle(builder, sizes, sizes, range(first, SLAB, 2)) for first in (0, 1)))
    # Sizes are ordered as their bits are, and a NaN is above them all: it reaches the scale, and so the result.
    bits = call(builder, f"llvm.vector.reduce.umax.v{LANES}i32", I32, builder.bitcast(pairs, ir.VectorType(I32, LANES)))
    scale = builder.fmul(larger(builder, F32(1e-20), builder.bitcast(bits, F32)), F32(1 / 127))
    # Adding 1.5 * 2^23 rounds to a whole number, which then lies in the low bits.
    shifted = fused(builder, x, broadcast(builder, builder.fdiv(F32(1), scale), SLAB), constant(F32, 12582912.0, SLAB))
    levels = builder.trunc(builder.bitcast(shifted, ir.VectorType(I32, SLAB)), ir.VectorType(I8, SLAB))
    whole = builder.sext(fold(builder, builder.sext(levels, ir.VectorType(I16, SLAB)), ir.IRBuilder.add), I32)
    total, bias = builder.fmul(builder.sitofp(whole, F32), scale), builder.mul(whole, I32(-MIDDLE))
    for word, value in ((0, levels), (SCALE, scale), (SUM, total), (BIAS, bias)):
        builder.store(value, builder.bitcast(builder.gep(y, [I64(word)]), value.type.as_pointer()), align=4)


def _levels(code: Code, form: int, slab: Any, column: int, quad: Any) -> Any:
    """A register of words for the outputs from `column` on, each with the levels of four inputs as bytes."""
    words = ir.VectorType(I32, code.lanes)
    if form == INT8:
        return code.load(code.at(slab, LINE + 4 * column, quad, 2 * LINE), words)
    both = code.load(code.at(slab, 2 * LINE + 4 * (column % LANES), quad, LINE), words)
    nibbles = code.builder.lshr(both, constant(I32, 4 * (column // LANES), code.lanes))
    return code.builder.and_(nibbles, constant(I32, 0x0F0F0F0F, code.lanes))


def _factors(code: Code, form: int, slab: Any, column: int) -> list[Any]:
    """The scales of the outputs from `column` on, and for 4 bits their lows."""
    offsets = (0,) if form == INT8 else (0, LINE)
    return [code.pairs(code.at(slab, offset + 4 * (column % LANES)))[column // LANES] for offset in offsets]


def dequantize(code: Code, form: int, slab: Any, strip: int, quad: Any, index: int) -> list[Any]:
    """The weights of input QUAD * quad + index, for the outputs from `strip` on and from `strip` + LANES on."""
    builder, registers = code.builder, []
    for column in (strip, strip + LANES):
        moved = builder.lshr(_levels(code, form, slab, column, quad), constant(I32, 8 * index, code.lanes))
        levels = builder.sitofp(builder.and_(moved, constant(I32, 255, code.lanes)), code.floats)
        scales, *lows = _factors(code, form, slab, column)
        zeros = lows[0] if lows else builder.fmul(scales, constant(F32, -MIDDLE, code.lanes))
        registers.append(fused(builder, levels, scales, zeros))
    return registers


def _x86_dot(code: Code, form: int, row: Any, levels: list[Any]) -> Any:
    builder, lanes = code.builder, code.lanes
    words, halves, octets = (ir.VectorType(kind, lanes * 32 // kind.width) for kind in (I32, I16, I8))
    inputs = [broadcast(builder, code.load(code.at(row, QUAD * quad), I32), lanes) for quad in range(len(levels))]
    sums = broadcast(builder, code.load(code.at(row, 4 * BIAS), I32) if form == INT8 else I32(0), lanes)
    if code.target.dot:
        for weights, x in zip(levels, inputs, strict=True):
            sums = call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", words, sums, weights, x)
        return sums
    name = "llvm.x86.avx512.{}.512" if lanes == 16 else "llvm.x86.avx2.{}"
    of_bytes, of_halves = map(name.format, ("pmaddubs.w", "pmaddw.d") if lanes == 16 else ("pmadd.ub.sw", "pmadd.wd"))
    pairs = [
        call(builder, of_bytes, halves, builder.bitcast(weights, octets), builder.bitcast(x, octets))
        for weights, x in zip(levels, inputs, strict=True)
    ]
    if form == INT4:  # a whole slab's sums fit in 16 bits
        pairs = [reduce(builder.add, pairs)]
    ones = constant(I16, 1, 2 * lanes)
    return reduce(builder.add, [call(builder, of_halves, words, each, ones) for each in pairs], sums)


def _arm_dot(code: Code, form: int, row: Any, levels: list[Any]) -> Any:
    builder, words, halves, octets = code.builder, *(ir.VectorType(kind, 128 // kind.width) for kind in (I32, I16, I8))
    sums = constant(I32, 0, 4)
    for quad, unsigned in enumerate(levels):
        weights = builder.bitcast(unsigned, octets)
        if form == INT8:  # Arm multiplies signed bytes only
            weights = builder.xor(weights, constant(I8, -MIDDLE, 16))
        quads = code.load(code.at(row, quad // 4 * 16), words)
        x = builder.bitcast(shuffle(builder, quads, quads, [quad % 4] * 4), octets)
        if code.target.dot:
            sums = call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", words, sums, weights, x)
            continue
        sides = ([shuffle(builder, each, each, range(first, first + 8)) for each in (weights, x)] for first in (0, 8))
        products = [call(builder, "llvm.aarch64.neon.smull.v8i16", halves, *side) for side in sides]
        pairs = call(builder, "llvm.aarch64.neon.addp.v8i16", halves, *products)
        sums = builder.add(sums, call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", words, pairs))
    return sums


def _tile(code: Code, form: int) -> None:
    """As `matmul_tile`, for x [slabs, rows, ROUNDED_WORDS]. A slab's weights stay in registers for all the rows."""
    rows, x, panel, slabs, start, start_pitch, y, y_pitch, ahead, ahead_bytes = code.function.args
    builder, lanes, columns = code.builder, code.lanes, range(0, PANEL, code.lanes)
    dot = _x86_dot if code.target.architecture == "x86_64" else _arm_dot
    together = code.target.accumulators // (SLAB // QUAD + 4)  # registers of outputs in one pass over the rows
    room = cgutils.alloca_once(builder, code.floats, code.target.tile_rows * len(columns))
    sums, cursor = builder.ptrtoint(room, I64), cgutils.alloca_once_value(builder, ahead)
    stride = code.each(builder.mul(builder.mul(slabs, rows), I64(len(columns) // together)), ahead_bytes)

    def cell(row: Any, column: int) -> Any:
        return code.at(sums, 4 * column, row, 4 * PANEL)

    with code.loop(rows) as row:
        for offset in (0, LINE):
            code.prefetch(code.at(y, offset, row, y_pitch))
        for column in columns:
            code.store(cell(row, column), constant(F32, 0, lanes))
        with builder.if_then(builder.icmp_unsigned("!=", start, I64(0))):
            for column in columns:
                code.store(cell(row, column), code.load(code.at(start, 4 * column, row, start_pitch), code.floats))
    with code.loop(slabs) as number:
        slab, inputs = (
            code.at(panel, 0, number, SLAB_BYTES[form]),
            code.at(x, 0, builder.mul(number, rows), 4 * ROUNDED_WORDS),
        )
        for first in range(0, len(columns), together):
            held = {
                column: (
                    [_levels(code, form, slab, column, quad) for quad in range(SLAB // QUAD)],
                    _factors(code, form, slab, column),
                )
                for column in columns[first : first + together]
            }
            with code.loop(rows) as row:
                place = builder.load(cursor)
                with code.loop(builder.udiv(code.at(stride, LINE - 1), I64(LINE))) as line:
                    code.prefetch(code.at(place, 0, line, LINE))
                builder.store(builder.add(place, stride), cursor)
                own = code.at(inputs, 0, row, 4 * ROUNDED_WORDS)
                scale, total = (
                    broadcast(builder, code.load(code.at(own, 4 * word), F32), lanes) for word in (SCALE, SUM)
                )
                results = {}
                for column, (levels, (scales, *lows)) in held.items():
                    before = code.load(cell(row, column), code.floats)
                    if lows:
                        before = fused(builder, lows[0], total, before)
                    whole = builder.sitofp(dot(code, form, own, levels), code.floats)
                    results[column] = fused(builder, whole, builder.fmul(scales, scale), before)
                for column, result in results.items():
                    code.store(cell(row, column), result)
    with code.loop(rows) as row:
        for column in columns:
            code.store(code.at(y, 4 * column, row, y_pitch), code.load(cell(row, column), code.floats))


def write_dots(module: Any, target: Target) -> None:
    family(module, target, "dot_tile", 11, _tile, (INT8, INT4))
