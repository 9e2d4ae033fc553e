"""`Group`: the ranks that run one model together, and the three exchanges that `Ops` makes among them."""

from abc import ABC, abstractmethod
from typing import Any, Protocol


class ByteSpan(Protocol):
    """Bytes inside `owner`, a one-dimensional tensor of the library. Address and size are multiples of 4."""

    @property
    def address(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def owner(self) -> Any: ...


class Group(ABC):
    """Every rank makes the same calls in the same order, with spans of the same size. None of them rounds a number.

    On a GPU they are queued on the stream given to `run_on`; in host memory they are done when they return.
    """

    rank: int
    size: int

    @abstractmethod
    def run_on(self, stream: int) -> None:
        """Takes the handle of a CUDA stream on this rank's GPU."""

    @abstractmethod
    def all_gather(self, target: ByteSpan, source: ByteSpan) -> None:
        """Fills `target` with the ranks' sources, end to end in the order of the ranks."""

    @abstractmethod
    def broadcast(self, span: ByteSpan) -> None:
        """Gives every rank the bytes of rank 0."""

    @abstractmethod
    def merge(self, span: ByteSpan) -> None:
        """Each 4-byte word is zero on all ranks but one at most, and every rank gets that one's."""
