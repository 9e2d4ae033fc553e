"""All that the GPU path asks of a tensor library and of the GPU: allocate, pointer, copy, stream, graph and IPC."""

import ctypes
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cleave.errors import CleaveError


class DeviceError(CleaveError):
    """The GPU or its driver refused a call."""


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """Bytes at an address, on the GPU or on the host. They last as long as `owner` does."""

    address: int
    size: int
    owner: Any

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Buffer":
        """A contiguous array's own memory."""
        return cls(array.ctypes.data, array.nbytes, array)

    def part(self, offset: int, size: int | None = None) -> "Buffer":
        size = self.size - offset if size is None else size
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError(f"{size} bytes at {offset} lie outside a buffer of {self.size}.")
        return Buffer(self.address + offset, size, self.owner)

    def view(self, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """Of host memory only."""
        memory = (ctypes.c_byte * self.size).from_address(self.address)
        memory.owner = self.owner  # type: ignore[attr-defined]
        return np.frombuffer(memoryview(memory), dtype)


@dataclass(frozen=True, slots=True)
class Launch:
    """One call of a Triton kernel, described in full, so that it can be compiled, run, or kept for a graph."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # None is a constant; a number has 32 bits unless it is `tl.int64` or `tl.constexpr`
    warps: int = 4
    stages: int = 3


class Library(ABC):
    """The tensor library, which holds the memory and the streams of one GPU, or host memory for the interpreter."""

    name: str

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """Its owner is a one-dimensional tensor of bytes."""

    @abstractmethod
    def stream(self) -> tuple[int, object]:
        """A new CUDA stream's handle, and what keeps it alive."""

    @abstractmethod
    def release(self) -> None:
        """Hands the GPU memory that it keeps for reuse back to the driver."""


class Event(ABC):
    """A point in a stream's work."""

    @abstractmethod
    def done(self) -> bool: ...

    @abstractmethod
    def wait(self) -> None:
        """Lets go of the GIL meanwhile."""


class Stream(ABC):
    """Work that runs in order, behind the caller's back. The caller keeps its buffers alive until it has run.

    Memory that only `Device.main` has used may be dropped at once, since its next user is on that stream too.
    """

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer) -> None:
        """All of `source`. With host memory that is not pinned, the host's side is done when the call returns."""

    @abstractmethod
    def copy_rows(
        self, target: Buffer, target_pitch: int, source: Buffer, source_pitch: int, size: int, rows: int
    ) -> None:
        """`rows` pieces of `size` bytes, which begin a pitch apart."""

    @abstractmethod
    def launch(self, launch: Launch) -> None: ...

    @abstractmethod
    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A call that puts all the launches on this stream at the cost of one."""

    @abstractmethod
    def mark(self) -> Event:
        """Happens when the work so far has run."""

    @abstractmethod
    def after(self, event: Event) -> None:
        """Later work waits for the event."""


class Device(ABC):
    """One GPU. Any thread may use it."""

    name: str
    architecture: str  # such as sm_90; part of the fingerprint
    processors: int
    grain: int  # the numbers that one program of a simple kernel should take
    library: Library
    main: Stream  # the model's
    allocated = 0  # the bytes from `allocate` that are still in use

    def allocate(self, size: int) -> Buffer:
        """Not zeroed."""
        buffer = self.library.allocate(size)
        self._count(size)
        weakref.finalize(buffer.owner, self._count, -size)
        return buffer

    @abstractmethod
    def pinned(self, size: int) -> Buffer:
        """Host memory that streams copy to and from without the caller waiting, and that kernels can address."""

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """The bytes that no process has taken, and all the bytes."""

    @abstractmethod
    def stream(self) -> Stream:
        """A new one, which runs beside `main`."""

    @abstractmethod
    def prepare(self, launches: Sequence[Launch]) -> None:
        """Compiles their kernels now, several at a time, and not at the first launch."""

    @abstractmethod
    def share(self, buffer: Buffer) -> bytes:
        """What another process on this host needs to `open` the buffer."""

    @abstractmethod
    def open(self, shared: bytes) -> AbstractContextManager[Buffer]:
        """Another process's buffer, on this GPU or a peer. Raises `DeviceError` if it is out of reach."""

    def upload(self, array: NDArray[Any]) -> Buffer:
        source = Buffer.of(np.ascontiguousarray(array))
        self.main.copy(target := self.allocate(source.size), source)
        return target

    def download(self, buffer: Buffer, dtype: DTypeLike) -> NDArray[Any]:
        """After the main stream's work so far."""
        array = np.empty(buffer.size, np.uint8)
        self.main.copy(Buffer.of(array), buffer)
        return array.view(dtype)

    def _count(self, size: int) -> None:
        self.allocated += size
