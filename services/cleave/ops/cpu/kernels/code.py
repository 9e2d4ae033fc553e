"""Writing functions in LLVM's own language, for one CPU's registers. Every parameter is an integer, addresses too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from cleave.ops.cpu.kernels.language import F32, I32, I64, constant, fetch_line
from cleave.ops.cpu.targets import Target

LINE = 64  # bytes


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

    def prefetch(self, address: Any, level: int = 2) -> None:
        fetch_line(self.builder, address, level)

    def each(self, count: Any, size: Any) -> Any:
        """The bytes that fall to each of `count` trips, rounded up."""
        builder = self.builder
        rounded_up = builder.add(size, builder.sub(count, I64(1)))
        return builder.zext(builder.udiv(builder.trunc(rounded_up, I32), builder.trunc(count, I32)), I64)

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


def family(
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
