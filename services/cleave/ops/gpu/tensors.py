"""Tensors on a GPU. Rows are computed when they are first read, which lets the reader fuse them into its own kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.ops.base import Floats, KVLayout, Tensors
from cleave.ops.checks import check_shape
from cleave.ops.device import Buffer, Device
from cleave.ops.gpu.driver.arguments import Kind, Pointer
from cleave.ops.gpu.kernels.rows import select
from cleave.ops.gpu.queue import GridRows, LaunchQueue

Recipe = Callable[[Pointer], None]  # launches what writes the rows there


class GpuTensor:
    """[rows, width], in float32 or bfloat16 as their first reader asks. `kind` is for a reader that takes either."""

    def __init__(
        self, queue: LaunchQueue, count: GridRows, width: int, recipe: Recipe | None, kind: Kind = "fp32"
    ) -> None:
        self.queue, self.count, self.width = queue, count, width
        self.recipe = recipe  # None once they have been computed
        self.shape: tuple[int, ...] = (count.rows, width)
        self._kind = kind
        self._copies: dict[Kind, Pointer] = {}

    @classmethod
    def holding(cls, queue: LaunchQueue, count: GridRows, width: int, pointer: Pointer) -> "GpuTensor":
        rows = cls(queue, count, width, None)
        rows.settle(pointer)
        return rows

    def settle(self, pointer: Pointer) -> None:
        """They have been computed, and are there."""
        self._copies[pointer.kind], self._kind, self.recipe = pointer, pointer.kind, None

    def stored(self, kind: Kind | None = None) -> Pointer:
        """As they are, or in `kind` if they are yet to be computed."""
        if self.recipe is not None:
            self.recipe(pointer := self.queue.allocate(self.count.rows, self.width, kind or self._kind))
            self.settle(pointer)
        return self._copies[self._kind]

    def exactly(self, kind: Kind) -> Pointer:
        stored = self.stored(kind)
        if kind not in self._copies:
            self._copies[kind] = copy = self.queue.allocate(self.count.rows, self.width, kind)
            self.queue.each_row(select, self.count.rows, self.width, x=stored, sources=None, y=copy)
        return self._copies[kind]


@dataclass(frozen=True, eq=False)
class GpuKVCache:
    """Each block is float16 [layers, KV heads, keys and values, block size, head size]."""

    memory: Buffer
    layout: KVLayout

    @property
    def blocks(self) -> int:
        return self.memory.size // self.layout.block_bytes


class GpuTensors(Tensors):
    def __init__(self, device: Device) -> None:
        self._queue = LaunchQueue(device)

    def from_numpy(self, array: NDArray[Any]) -> GpuTensor:
        pointer = Pointer(self._queue.device.upload(array.astype(np.float32, copy=False)), "fp32")
        rows = GpuTensor.holding(self._queue, GridRows(prod(array.shape[:-1])), array.shape[-1], pointer)
        rows.shape = array.shape
        return rows

    def to_numpy(self, tensor: Any) -> Floats:
        return self._queue.device.download(self.buffer(tensor), np.float32).reshape(tensor.shape)

    def rows(self, tensor: Any) -> int:
        count: int = tensor.count.rows
        return count

    def buffer(self, tensor: Any) -> Buffer:
        """The float32 values, once the main stream has run what this leaves on it."""
        buffer: Buffer = tensor.exactly("fp32").buffer.part(0, 4 * prod(tensor.shape))
        return buffer

    def kv_cache(self, memory: Any, layout: KVLayout) -> GpuKVCache:
        if not isinstance(memory, Buffer):
            raise TypeError("The GPU kernels need a KV pool in the GPU's memory.")
        return GpuKVCache(memory, layout)


def vector(tensor: Any, width: int) -> Pointer | None:
    if tensor is None:
        return None
    check_shape(tensor, width)
    pointer: Pointer = tensor.exactly("fp32")
    return pointer
