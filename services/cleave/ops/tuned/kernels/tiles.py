"""The innermost loops, written in LLVM's own language for each CPU's registers.

A tile is a few rows by PANEL columns of sums. For each input in turn it multiplies one number of each row into
one row of weights, keys or values, and adds. Nothing is summed across lanes, so a sum's order and bits do not
depend on the tile's height or the registers' width.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from cleave.ops.tuned.instructions import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT4,
    INT8,
    LANES,
    MAX_HEAD_SIZE,
    PAGE,
    PANEL,
    RANGE,
    SLAB,
    SLAB_BYTES,
)
from cleave.ops.tuned.kernels.language import F32, I32, I64, INT, VOID, broadcast, call, constant, fused, native
from cleave.ops.tuned.targets import Target

# Floats from one row to the next. The extra vector keeps rows out of each other's cache sets.
HEAD_PITCH = MAX_HEAD_SIZE + LANES
SCORE_PITCH = RANGE + LANES
RUN = 4  # inputs in one turn of a product's loop
LINE = 64

# Every parameter is an integer, addresses too. The first of a tile picks its variant, and the second is its height.
tile_rows = native("tile_rows", INT)
relax = native("relax", VOID)
product_tile = native("product_tile", VOID, *[INT] * 11)
score_tile = native("score_tile", VOID, *[INT] * 9)
value_tile = native("value_tile", VOID, *[INT] * 8)
widen = native("widen", VOID, *[INT] * 4)


class Code:
    """One function being written."""

    def __init__(self, module: Any, target: Target, name: str, parameters: int) -> None:
        self.function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * parameters), name)
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.target = target
        self.lanes = target.lanes
        self.floats = ir.VectorType(F32, target.lanes)

    def at(self, address: Any, offset: int = 0, index: Any = None, pitch: Any = 0) -> Any:
        """address + offset + index * pitch"""
        if index is not None:
            index, pitch = (I64(value) if isinstance(value, int) else value for value in (index, pitch))
            address = self.builder.add(address, self.builder.mul(index, pitch))
        return self.builder.add(address, I64(offset))

    def load(self, address: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, address: Any, value: Any) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=4)

    def prefetch(self, address: Any) -> None:
        pointer = self.builder.inttoptr(address, ir.IntType(8).as_pointer())
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))  # to the second level

    @contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        with cgutils.for_range(self.builder, I64(count) if isinstance(count, int) else count) as loop:
            yield loop.index

    def columns(self, address: Any, element_bytes: int) -> Any:
        """One register of float32 or float16 numbers."""
        if element_bytes == 4:
            return self.load(address, self.floats)
        return self.builder.fpext(self.load(address, ir.VectorType(ir.HalfType(), self.lanes)), self.floats)

    def pairs(self, address: Any) -> list[Any]:
        """Two registers from words that hold two bfloat16 numbers each."""
        builder, words = self.builder, self.load(address, ir.VectorType(I32, self.lanes))
        low = builder.shl(words, constant(I32, 16, self.lanes))
        high = builder.and_(words, constant(I32, -0x10000, self.lanes))
        return [builder.bitcast(low, self.floats), builder.bitcast(high, self.floats)]

    def passes(self, rows: int) -> list[list[int]]:
        """The strips that each pass over the inputs sums. Strip s is one register at column s, and one at s + LANES."""
        strips = list(range(0, LANES, self.lanes))
        size = len(strips)
        while 2 * rows * size > self.target.accumulators or (size > 1 and rows * size == 6 and self.lanes == 8):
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


def _slab_reader(code: Code, form: int, slab: Any, strip: int) -> Callable[[Any, int], list[Any]]:
    """Reads a strip's two registers for input RUN * turn + index of a slab. `packing` describes the forms."""
    builder, lanes = code.builder, code.lanes
    scales = code.pairs(code.at(slab, 4 * strip)) if form in (INT8, INT4) else []
    zeros = []
    if form == INT4:
        lows = code.pairs(code.at(slab, LINE + 4 * strip))
        zeros = [fused(builder, s, constant(F32, -16, lanes), low) for s, low in zip(scales, lows, strict=True)]

    def read(turn: Any, index: int) -> list[Any]:
        if form == BFLOAT16:
            return code.pairs(code.at(slab, LINE * index + 4 * strip, turn, RUN * LINE))
        return [read_half(turn, index, half) for half in range(2)]

    def read_half(turn: Any, index: int, half: int) -> Any:
        element = index * PANEL + half * LANES + strip
        if form in (FLOAT32, FLOAT16):
            size = 4 if form == FLOAT32 else 2
            return code.columns(code.at(slab, element * size, turn, RUN * PANEL * size), size)
        if form == INT8:
            levels = code.load(code.at(slab, LINE + element, turn, RUN * PANEL), ir.VectorType(ir.IntType(8), lanes))
            return builder.fmul(builder.sitofp(levels, code.floats), scales[half])
        # Moved to the top of the fraction of 16.0, four bits read as 16 + level.
        words = code.load(code.at(slab, 2 * LINE + 4 * strip, turn, LINE), ir.VectorType(I32, lanes))
        shift = 19 - 4 * (2 * index + half)
        moved = (builder.shl if shift > 0 else builder.lshr)(words, constant(I32, abs(shift), lanes))
        bits = builder.or_(builder.and_(moved, constant(I32, 15 << 19, lanes)), constant(I32, 0x41800000, lanes))
        return fused(builder, builder.bitcast(bits, code.floats), scales[half], zeros[half])

    return read


def _product(code: Code, form: int, rows: int) -> None:
    """y = start + x [slabs, rows, SLAB] times a panel, fetching `ahead_bytes` at `ahead` on the way.

    `start` may be null, and pitches are in bytes.
    """
    x, panel, slabs, start, start_pitch, y, y_pitch, ahead, ahead_bytes = code.function.args
    builder, passes = code.builder, code.passes(rows)
    turns = SLAB // RUN
    fetches = max(1, -(-SLAB_BYTES[form] // (turns * LINE * len(passes))))  # in a turn, at most
    all_turns = builder.mul(slabs, I64(turns * len(passes)))
    rounded_up = builder.add(ahead_bytes, builder.sub(all_turns, I64(1)))
    stride = builder.zext(builder.udiv(builder.trunc(rounded_up, I32), builder.trunc(all_turns, I32)), I64)
    cursor = cgutils.alloca_once_value(builder, ahead)
    for strips in passes:
        sums = Sums(code, rows, strips)
        with builder.if_then(builder.icmp_unsigned("!=", start, I64(0))):
            sums.load(start, start_pitch)
        for row in range(rows):
            for offset in (0, LINE):
                code.prefetch(code.at(y, offset, row, y_pitch))
        with code.loop(slabs) as slab:
            readers = [_slab_reader(code, form, code.at(panel, 0, slab, SLAB_BYTES[form]), strip) for strip in strips]
            inputs = code.at(x, 0, slab, 4 * rows * SLAB)
            with code.loop(turns) as turn:
                place = builder.load(cursor)
                code.prefetch(place)
                with builder.if_then(builder.icmp_unsigned(">", stride, I64(LINE))):
                    for line in range(1, fetches):
                        code.prefetch(code.at(place, line * LINE))
                builder.store(builder.add(place, stride), cursor)
                for index in range(RUN):
                    registers = [register for read in readers for register in read(turn, index)]
                    sums.add(code.at(inputs, 4 * index, turn, 4 * RUN), 4 * SLAB, registers)
        sums.store(y, y_pitch)


def _widen(code: Code, form: int) -> None:
    """Writes slabs in the float32 form."""
    panel, slabs, y = code.function.args
    with code.loop(slabs) as slab:
        for strip in range(0, LANES, code.lanes):
            read = _slab_reader(code, form, code.at(panel, 0, slab, SLAB_BYTES[form]), strip)
            with code.loop(SLAB // RUN) as turn:
                place = code.at(code.at(y, 4 * strip, slab, SLAB_BYTES[FLOAT32]), 0, turn, 4 * RUN * PANEL)
                for index in range(RUN):
                    for half, register in enumerate(read(turn, index)):
                        code.store(code.at(place, 4 * (index * PANEL + half * LANES)), register)


def _score(code: Code, element_bytes: int, rows: int) -> None:
    """Queries times the keys of two pages, fetching two other pages on the way."""
    queries, first, second, head_size, scores, *ahead = code.function.args
    for number, strips in enumerate(code.passes(rows)):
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
    """Shares times PANEL columns of the values of `tokens` tokens, which begin `offset` bytes into each token's.

    On the way it fetches a like part of the keys of the pages that lie one range further on in `pages`.
    """
    shares, pages, tokens, offset, token_bytes, y = code.function.args
    builder = code.builder
    for strips in code.passes(rows):
        sums = Sums(code, rows, strips)
        with code.loop(builder.udiv(code.at(tokens, PAGE - 1), I64(PAGE))) as page:
            values = builder.add(code.load(code.at(pages, 0, page, 8), I64), offset)
            next_page = code.load(code.at(pages, 8 * RANGE // PAGE, page, 8), I64)
            ahead = code.at(next_page, 0, builder.add(token_bytes, offset), PAGE)
            page_shares = code.at(shares, 0, page, 4 * PAGE)
            with code.loop(call(builder, "llvm.smin.i64", I64, code.at(tokens, 0, page, -PAGE), I64(PAGE))) as token:
                code.prefetch(code.at(ahead, 0, token, PANEL * element_bytes))
                registers = [
                    code.columns(code.at(values, column * element_bytes, token, token_bytes), element_bytes)
                    for column in sums.columns
                ]
                sums.add(code.at(page_shares, 0, token, 4), 4 * SCORE_PITCH, registers)
        sums.store(y, 4 * HEAD_PITCH)


def _family(
    module: Any, target: Target, name: str, parameters: int, write: Callable[..., None], *choices: Sequence[int]
) -> None:
    """One function for each choice, and one that calls the right one by its first parameters."""
    entry = Code(module, target, name, parameters)
    builder, arguments = entry.builder, entry.function.args

    def branch(chosen: tuple[int, ...]) -> None:
        if len(chosen) == len(choices):
            code = Code(module, target, "_".join(map(str, (name, *chosen))), parameters - len(choices))
            code.function.attributes.add("noinline")
            write(code, *chosen)
            code.builder.ret_void()
            builder.call(code.function, arguments[len(choices) :])
            builder.ret_void()
            return
        blocks = [builder.append_basic_block() for _ in choices[len(chosen)]]
        switch = builder.switch(arguments[len(chosen)], blocks[0])
        for value, block in zip(choices[len(chosen)], blocks, strict=True):
            switch.add_case(I64(value), block)
            builder.position_at_end(block)
            branch((*chosen, value))

    branch(())


def tiles_module(target: Target) -> str:
    module = ir.Module("tiles")
    forms, heights = range(len(SLAB_BYTES)), range(1, target.tile_rows + 1)
    _family(module, target, "product_tile", 11, _product, forms, heights)
    _family(module, target, "score_tile", 9, _score, (2, 4), heights)
    _family(module, target, "value_tile", 8, _value, (2, 4), heights)
    _family(module, target, "widen", 4, _widen, forms)

    rows = ir.Function(module, ir.FunctionType(I64, []), "tile_rows")
    ir.IRBuilder(rows.append_basic_block()).ret(I64(target.tile_rows))

    builder = Code(module, target, "relax", 0).builder
    if target.architecture == "x86_64":
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    else:
        call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))  # Arm's own hint for spinning takes no time
    builder.ret_void()
    return str(module)
