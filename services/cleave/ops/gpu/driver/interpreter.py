"""Runs the kernels in Triton's interpreter, on host memory, when TRITON_INTERPRET=1: slow, but it needs no GPU."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import psutil
import triton.language as tl
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from cleave.ops.device import Buffer, Device, DeviceError, Event, Launch, Library, Stream
from cleave.ops.gpu.driver.arguments import Pointer, Tiles
from cleave.ops.gpu.driver.compiler import annotations

_one_at_a_time = threading.Lock()  # the interpreter keeps its state in globals


class _Past(Event):
    def done(self) -> bool:
        return True

    def wait(self) -> None:
        pass


class _AtOnce(Stream):
    def copy(self, target: Buffer, source: Buffer) -> None:
        ctypes.memmove(target.part(0, source.size).address, source.address, source.size)

    def copy_rows(
        self, target: Buffer, target_pitch: int, source: Buffer, source_pitch: int, size: int, rows: int
    ) -> None:
        for row in range(rows):
            self.copy(target.part(row * target_pitch), source.part(row * source_pitch, size))

    def launch(self, launch: Launch) -> None:
        arguments = {name: _argument(launch.arguments[name], kind) for name, kind in annotations(launch.kernel).items()}
        with _one_at_a_time, np.errstate(all="ignore"):
            launch.kernel[launch.grid](**arguments)

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        def replay() -> None:
            for launch in launches:
                self.launch(launch)

        return replay

    def mark(self) -> Event:
        return _Past()

    def after(self, event: Event) -> None:
        pass


class InterpretedDevice(Device):
    def __init__(self, library: Library) -> None:
        _mend_interpreter()
        self.name, self.architecture = "Triton's interpreter", "interpreter"
        self.processors, self.grain = 2, 1 << 14  # its time goes by the program, hardly by the number
        self.library = library
        self.main = self.stream()

    def pinned(self, size: int) -> Buffer:
        return self.allocate(size)

    def memory(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def stream(self) -> Stream:
        return _AtOnce()

    def prepare(self, launches: Sequence[Launch]) -> None:
        pass

    def share(self, buffer: Buffer) -> bytes:
        return b""

    def open(self, shared: bytes) -> AbstractContextManager[Buffer]:
        raise DeviceError("The interpreter's memory is private to its process.")


def _argument(value: Any, annotation: Any) -> Any:
    if value is None or annotation is tl.constexpr:
        return value
    if isinstance(value, Pointer):
        return _scalar(value.buffer.address, np.uint64, tl.str_to_ty(f"*{value.kind}", None))
    if isinstance(value, Tiles):
        shape, strides = (
            [_scalar(size, np.int32, tl.int32) for size in value.shape],
            [_scalar(value.pitch, np.int64, tl.int64), tl.constexpr(1)],
        )
        tile = list(map(tl.constexpr, value.tile))
        return interpreter.interpreter_semantic.make_tensor_descriptor(
            _argument(value.pointer, None), shape, strides, tile
        )
    if isinstance(value, float):
        return _scalar(value, np.float32, tl.float32)
    return _scalar(value, np.int64, tl.int64) if annotation is tl.int64 else _scalar(value, np.int32, tl.int32)


def _scalar(value: float, dtype: type[np.generic], kind: Any) -> Any:
    return tl.tensor(TensorHandle(np.array([value], dtype), kind), kind)


def _numbers(handle: Any) -> NDArray[Any]:
    numbers: NDArray[Any] = handle.data.view(bfloat16) if handle.dtype.scalar == tl.bfloat16 else handle.data
    return numbers


@cache
def _mend_interpreter() -> None:
    """Triton 3.6 holds bfloat16 as integers, leaves a matmul's order of summing to BLAS, and predates NumPy 2.4."""
    builder = interpreter.interpreter_builder
    own_cast, own_binary, own_patch = builder.cast_impl, builder.binary_op, interpreter._patch_lang_tensor

    def cast(source: Any, kind: Any) -> Any:
        if kind.scalar == tl.bfloat16:
            return TensorHandle(_numbers(source).astype(bfloat16).view(np.uint16), kind.scalar)
        if source.dtype.scalar == tl.bfloat16:
            source = TensorHandle(_numbers(source).astype(np.float32), tl.float32)
        return own_cast(source, kind)

    def dot(left: Any, right: Any, sums: Any, *_: Any) -> Any:
        """Like a tensor core, it rounds once for every 16 products, whatever the size of the tile."""
        a, b, total = _numbers(left).astype(np.float64), _numbers(right).astype(np.float64), sums.data
        for k in range(0, a.shape[-1], 16):
            total = (a[..., k : k + 16] @ b[..., k : k + 16, :] + total).astype(sums.data.dtype)
        return TensorHandle(total, sums.dtype.scalar)

    def binary(*arguments: Any) -> Any:
        result = own_binary(*arguments)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result  # not the operands' type

    def patch_tensor(tensor: Any, scope: Any) -> None:
        own_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def call(function: Any, *arguments: Any, **named: Any) -> Any:
        """Triton patches its language again at each call within a kernel, which takes most of the time."""
        return function.rewrite()(*arguments, **named)

    builder.cast_impl, builder.create_dot, builder.binary_op = cast, dot, binary
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang_tensor = patch_tensor
    interpreter.InterpretedFunction.__call__ = call
    interpreter._patch_lang(tl.zeros.fn)  # for good: the language's own functions, which those calls would have patched
