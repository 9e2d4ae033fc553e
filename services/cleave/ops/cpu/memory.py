"""Memory that Paddle holds and kernels see by its address, and the CPU's `Tensors` over it."""

import ctypes
import struct
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from cleave.ops.base import Floats, Tensor
from cleave.ops.cpu.instructions import PANEL
from cleave.ops.paddle_tensors import PaddleTensors

SPARE_FLOATS = 2 * PANEL  # kernels read whole vectors, also at the end of a buffer
KEPT_FLOATS = 1 << 20  # buffers up to this size are used again: in a step, a call to Paddle takes 0.1 ms

_Buffers = deque[tuple[int, paddle.Tensor]]
_kept: defaultdict[int, _Buffers] = defaultdict(lambda: deque(maxlen=4))  # by size


@dataclass(slots=True)
class _Loan:
    """A buffer that goes back to `kept` when nothing refers to this."""

    buffer: tuple[int, paddle.Tensor]
    kept: _Buffers

    def __del__(self) -> None:
        self.kept.append(self.buffer)


def _empty(floats: int) -> paddle.Tensor:
    return paddle.empty([floats + SPARE_FLOATS], "float32").cpu()


class Region(NamedTuple):
    """An address, and what keeps it valid."""

    address: int
    owner: Any
    loan: _Loan | None = None

    @staticmethod
    def of(tensor: paddle.Tensor) -> "Region":
        return Region(tensor.data_ptr(), tensor)

    @staticmethod
    def allocate(floats: int) -> "Region":
        if floats > KEPT_FLOATS:
            return Region.of(_empty(floats))
        size = 1 << (floats - 1).bit_length()
        try:
            buffer = _kept[size].pop()
        except IndexError:
            buffer = (tensor := _empty(size)).data_ptr(), tensor
        return Region(*buffer, _Loan(buffer, _kept[size]))

    @staticmethod
    def of_array(values: "array[int]") -> "Region":
        return Region(values.buffer_info()[0], values)

    @staticmethod
    def holding(values: Any, dtype: type[np.generic]) -> "Region":
        """For small inputs that kernels read one number at a time. It may be the array itself."""
        held = np.ascontiguousarray(values, dtype)
        return Region(held.ctypes.data, held)

    @staticmethod
    def of_record(record: tuple[Any, ...]) -> "Region":
        words = array("q", encode(record))
        return Region(words.buffer_info()[0], (words, record))

    def word(self, index: int) -> "Region":
        return Region(self.address + 8 * index, self.owner, self.loan)


@cache
def _layout(kind: type) -> struct.Struct:
    return struct.Struct("".join("d" if hint is float else "q" for hint in kind.__annotations__.values()))


def encode(record: tuple[Any, ...]) -> bytes:
    """A record of `instructions` as words."""
    return _layout(type(record)).pack(*[field.address if type(field) is Region else field or 0 for field in record])


class RowCount(NamedTuple):
    """A number of rows, which in a recorded program changes from step to step."""

    word: Region
    most: int
    fixed: bool = False

    @staticmethod
    def exactly(rows: int) -> "RowCount":
        return RowCount(Region.of_array(array("q", [rows])), rows, fixed=True)

    def read(self) -> int:
        return ctypes.c_int64.from_address(self.word.address).value

    def matches(self, other: "RowCount") -> bool:
        return self.most == other.most if self.fixed and other.fixed else self.word.address == other.word.address


@dataclass(frozen=True, eq=False)
class CpuTensor:
    """A float32 tensor [count, *row shape]."""

    memory: Region
    count: RowCount
    row_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count.most, *self.row_shape

    @property
    def width(self) -> int:
        (width,) = self.row_shape
        return width

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """An array made from this refers to it, and so keeps its memory."""
        return {"version": 3, "shape": self.shape, "typestr": "<f4", "data": (self.memory.address, False)}


class CpuTensors(PaddleTensors):
    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        tensor = CpuTensor(Region.allocate(array.size), RowCount.exactly(len(array)), array.shape[1:])
        self.to_numpy(tensor)[...] = array
        return tensor

    def rows(self, tensor: Any) -> int:
        return int(tensor.count.most)

    def to_numpy(self, tensor: Any) -> Floats:
        if not tensor.count.fixed:
            raise TypeError("A tensor has no values while its forward pass is being captured.")
        return np.asarray(tensor)
