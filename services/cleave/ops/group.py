"""`Group`: the ranks that run one model together, and the three exchanges that `Ops` makes among them."""

from abc import ABC, abstractmethod

from cleave.ops.device import Buffer


class Group(ABC):
    """Every rank makes the same calls in the same order, with buffers of the same size. None of them rounds a number.

    A buffer's owner is a one-dimensional tensor of the library, and its address and size are multiples of 4.
    On a GPU they are queued on the stream given to `run_on`; in host memory they are done when they return.
    """

    rank: int
    size: int

    @abstractmethod
    def run_on(self, stream: int) -> None:
        """Takes the handle of a CUDA stream on this rank's GPU."""

    @abstractmethod
    def all_gather(self, target: Buffer, source: Buffer) -> None:
        """Fills `target` with the ranks' sources, end to end in the order of the ranks."""

    @abstractmethod
    def broadcast(self, buffer: Buffer) -> None:
        """Gives every rank the bytes of rank 0."""

    @abstractmethod
    def merge(self, buffer: Buffer) -> None:
        """Each 4-byte word is zero on all ranks but one at most, and every rank gets that one's."""
