"""The innermost loops, written in LLVM's own language for each CPU's registers.

A tile is a few rows by PANEL columns of sums. For each input in turn it multiplies one number of each row into
one row of weights, keys or values, and adds. Nothing is summed across lanes, so a sum's order and bits do not
depend on the tile's height or the registers' width.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from cleave.ops.cpu.instructions import (
    BFLOAT16,
    FLOAT32,
    INT8,
    LANES,
    MAX_HEAD_SIZE,
    PAGE,
    PANEL,
    RANGE,
    SLAB,
    SLAB_BYTES,
)
from cleave.ops.cpu.kernels.code import LINE, Code, family
from cleave.ops.cpu.kernels.dots import QUAD, dequantize, write_dots
from cleave.ops.cpu.kernels.language import F32, I32, I64, INT, VOID, broadcast, call, constant, fused, native
from cleave.ops.cpu.targets import Target

# Floats from one row to the next. The extra vector keeps rows out of each other's cache sets.
HEAD_PITCH = MAX_HEAD_SIZE + LANES
SCORE_PITCH = RANGE + LANES
RUN = QUAD  # inputs in one trip of a matmul's loop

# The first parameter of a tile picks its variant, and the second is its height.
tile_rows = native("tile_rows", INT)
relax = native("relax", VOID)
matmul_tile = native("matmul_tile", VOID, *[INT] * 11)
score_tile = native("score_tile", VOID, *[INT] * 9)
value_tile = native("value_tile", VOID, *[INT] * 8)
widen = native("widen", VOID, *[INT] * 3)


def _passes(code: Code, rows: int) -> list[list[int]]:
    """The strips that each pass over the inputs sums. Strip s is one register at column s, and one at s + LANES."""
    strips = list(range(0, LANES, code.lanes))
    size = len(strips)
    while 2 * rows * size > code.target.accumulators or (size > 1 and rows * size == 6 and code.lanes == 8):
        size //= 2
    return [strips[start : start + size] for start in range(0, len(strips), size)]


class Sums:
    """A tile's accumulators, for some strips."""

    def __init__(self, code: Code, rows: int, strips: Sequence[int]) -> None:
        self.code, self.rows = code, rows
        self.columns = [strip + half for strip in strips for half in (0, LANES)]
        self.cells = [
            [cgutils.alloca_once_value(code.builder, constant(F32, 0, code.lanes)) for _ in self.columns]
            for _ in range(rows)
        ]

    def _places(self, address: Any, pitch: Any) -> Iterator[tuple[Any, Any]]:
        for row, cells in enumerate(self.cells):
            for column, cell in zip(self.columns, cells, strict=True):
                yield self.code.at(address, 4 * column, row, pitch), cell

    def load(self, address: Any, pitch: Any) -> None:
        for place, cell in self._places(address, pitch):
            self.code.builder.store(self.code.load(place, self.code.floats), cell)

    def store(self, address: Any, pitch: Any) -> None:
        for place, cell in self._places(address, pitch):
            self.code.store(place, self.code.builder.load(cell))

    def add(self, address: Any, pitch: int, registers: Sequence[Any]) -> None:
        """Adds to each row its float at `address` times the registers."""
        code, builder = self.code, self.code.builder
        for row, cells in enumerate(self.cells):
            factor = broadcast(builder, code.load(code.at(address, row * pitch), F32), code.lanes)
            for register, cell in zip(registers, cells, strict=True):
                builder.store(fused(builder, factor, register, builder.load(cell)), cell)


def _weights(code: Code, form: int, slab: Any, strip: int, trip: Any, index: int) -> list[Any]:
    """A strip's two registers for input RUN * trip + index of a slab. `packing` describes the forms."""
    if form == BFLOAT16:
        return code.pairs(code.at(slab, LINE * index + 4 * strip, trip, RUN * LINE))
    size = 4 if form == FLOAT32 else 2
    columns = (index * PANEL + half + strip for half in (0, LANES))
    return [code.columns(code.at(slab, column * size, trip, RUN * PANEL * size), size) for column in columns]


def _matmul(code: Code, form: int, rows: int) -> None:
    """y = start + x [slabs, rows, SLAB] times a panel, fetching `ahead_bytes` at `ahead` on the way.

    `start` may be null, and pitches are in bytes.
    """
    x, panel, slabs, start, start_pitch, y, y_pitch, ahead, ahead_bytes = code.function.args
    builder, passes = code.builder, _passes(code, rows)
    trips = SLAB // RUN
    level = 1 if 2 * rows < code.target.tile_rows else 2  # so few rows are a whole band, which fetches close ahead
    fetches = max(1, -(-SLAB_BYTES[form] // (trips * LINE * len(passes))))  # in a trip
    stride = code.each(builder.mul(slabs, I64(fetches * trips * len(passes))), ahead_bytes)
    cursor = cgutils.alloca_once_value(builder, ahead)
    for strips in passes:
        sums = Sums(code, rows, strips)
        with builder.if_then(builder.icmp_unsigned("!=", start, I64(0))):
            sums.load(start, start_pitch)
        for row in range(rows):
            for offset in (0, LINE):
                code.prefetch(code.at(y, offset, row, y_pitch))
        with code.loop(slabs) as slab:
            weights, inputs = code.at(panel, 0, slab, SLAB_BYTES[form]), code.at(x, 0, slab, 4 * rows * SLAB)
            with code.loop(trips) as trip:
                for index in range(RUN):
                    for _ in range(index, fetches, RUN):  # spread out: a burst would hold up the loads behind it
                        code.prefetch(place := builder.load(cursor), level)
                        builder.store(builder.add(place, stride), cursor)
                    registers = [each for strip in strips for each in _weights(code, form, weights, strip, trip, index)]
                    sums.add(code.at(inputs, 4 * index, trip, 4 * RUN), 4 * SLAB, registers)
        sums.store(y, y_pitch)


def _widen(code: Code, form: int) -> None:
    """Writes a slab in the float32 form."""
    slab, y = code.function.args
    read = dequantize if form >= INT8 else _weights
    with code.loop(SLAB // RUN) as trip:
        for strip in range(0, LANES, code.lanes):
            for index in range(RUN):
                for half, register in enumerate(read(code, form, slab, strip, trip, index)):
                    code.store(code.at(y, 4 * (index * PANEL + half * LANES + strip), trip, 4 * RUN * PANEL), register)


def _score(code: Code, element_bytes: int, rows: int) -> None:
    """Queries times the keys of two pages, fetching two other pages on the way."""
    queries, first, second, head_size, scores, *ahead = code.function.args
    for number, strips in enumerate(_passes(code, rows)):
        sums = Sums(code, rows, strips)
        with code.loop(head_size) as index:
            for page in ahead if number == 0 else ():
                code.prefetch(code.at(page, 0, index, LINE))
            registers = [
                code.columns(code.at(keys, strip * element_bytes, index, PAGE * element_bytes), element_bytes)
                for strip in strips
                for keys in (first, second)
            ]
            sums.add(code.at(queries, 0, index, 4), 4 * HEAD_PITCH, registers)
        sums.store(scores, 4 * SCORE_PITCH)


def _value(code: Code, element_bytes: int, rows: int) -> None:
    """`probs` times PANEL columns of the values of `tokens` tokens, which begin `offset` bytes into each token's.

    On the way it fetches a like part of the keys of the pages that lie one range further on in `pages`.
    """
    probs, pages, tokens, offset, token_bytes, y = code.function.args
    builder = code.builder
    for strips in _passes(code, rows):
        sums = Sums(code, rows, strips)
        with code.loop(builder.udiv(code.at(tokens, PAGE - 1), I64(PAGE))) as page:
            values = builder.add(code.load(code.at(pages, 0, page, 8), I64), offset)
            next_page = code.load(code.at(pages, 8 * RANGE // PAGE, page, 8), I64)
            ahead = code.at(next_page, 0, builder.add(token_bytes, offset), PAGE)
            page_probs = code.at(probs, 0, page, 4 * PAGE)
            with code.loop(call(builder, "llvm.smin.i64", I64, code.at(tokens, 0, page, -PAGE), I64(PAGE))) as token:
                code.prefetch(code.at(ahead, 0, token, PANEL * element_bytes))
                registers = [
                    code.columns(code.at(values, column * element_bytes, token, token_bytes), element_bytes)
                    for column in sums.columns
                ]
                sums.add(code.at(page_probs, 0, token, 4), 4 * SCORE_PITCH, registers)
        sums.store(y, 4 * HEAD_PITCH)


def tiles_module(target: Target) -> str:
    module = ir.Module("tiles")
    heights = range(1, target.tile_rows + 1)
    family(module, target, "matmul_tile", 11, _matmul, range(INT8), heights)
    family(module, target, "score_tile", 9, _score, (2, 4), heights)
    family(module, target, "value_tile", 8, _value, (2, 4), heights)
    family(module, target, "widen", 3, _widen, range(len(SLAB_BYTES)))
    write_dots(module, target)

    rows = ir.Function(module, ir.FunctionType(I64, []), "tile_rows")
    ir.IRBuilder(rows.append_basic_block()).ret(I64(target.tile_rows))

    builder = Code(module, target, "relax", 0).builder
    if target.architecture == "x86_64":
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    else:
        call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))  # Arm's own hint for spinning takes no time
    builder.ret_void()
    return str(module)
