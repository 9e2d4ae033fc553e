"""A KV pool in the host's memory, and how another process of the same user on the same host opens it.

A shared pool is a memory file with no path: it goes with its last process, and /dev/shm's size does not bound it.
"""

import mmap
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from cleave.kv.memory import Blocks, Frame, Memory, OutOfReach, Shard
from cleave.ops.base import KVLayout
from cleave.v1.prefill_pb2 import SharedPool


class HostMemory(Memory[Blocks]):
    """Zeroed, and its pages are taken only as they are written. A shared pool lasts as long as the process."""

    def __init__(self, layout: KVLayout, blocks: int, *, first_head: int = 0, shared: bool) -> None:
        super().__init__(layout, blocks, first_head)
        place, size = self.place, blocks * layout.block_bytes
        if shared and sys.platform == "linux":
            place.pid, place.descriptor = os.getpid(), os.memfd_create(_name(place))
            os.fchmod(place.descriptor, 0o600)
            os.ftruncate(place.descriptor, size)
            mapping = mmap.mmap(place.descriptor, size)
        else:
            mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # on a page boundary, which NumPy's own memory is not
        self.shards.append(Shard(self.heads_of(place), _as_blocks(mapping, blocks)))

    def copy_block(self, source: int, target: int) -> None:
        for shard in self.shards:
            shard.memory[target] = shard.memory[source]

    def read_into(self, blocks: Sequence[int], rows: Iterable[Blocks]) -> None:
        shards = self._distinct_shards()
        for block, row in zip(blocks, rows, strict=True):
            for shard in shards:
                self._by_head(row)[:, shard.heads.start : shard.heads.stop] = self._by_head(shard.memory[block])

    def write(self, blocks: Sequence[int], frames: Iterable[Frame | Blocks]) -> None:
        for block, frame in zip(blocks, frames, strict=True):
            self.write_heads(block, self.heads, np.frombuffer(frame, np.uint8))

    def write_heads(self, block: int, heads: range, piece: Blocks) -> None:
        """Puts `piece`, these heads of one block, in every shard that holds some of them."""
        for shard in self.shards:
            here, there = shard.overlap(heads)
            self._by_head(shard.memory[block])[:, here] = self._by_head(piece)[:, there]

    @contextmanager
    def map(self, place: SharedPool) -> Iterator[Blocks]:
        with self.open_file(place, os.O_RDWR) as descriptor:
            yield _as_blocks(mmap.mmap(descriptor, self.bytes_of(place)), place.blocks)

    @contextmanager
    def open_file(self, place: SharedPool, access: int) -> Iterator[int]:
        """A descriptor of another process's shard. Raises `OutOfReach`."""
        if not place.pid or sys.platform != "linux":
            raise OutOfReach("it is not in shared memory")
        with ExitStack() as stack:
            try:
                # On another host the pid is a stranger's. O_PATH pins whatever file it names without opening it,
                # and only the pool has the token in its name.
                pinned = os.open(f"/proc/{place.pid}/fd/{place.descriptor}", os.O_PATH)
                stack.callback(os.close, pinned)
                path = f"/proc/self/fd/{pinned}"
                if os.readlink(path).removesuffix(" (deleted)") != f"/memfd:{_name(place)}":
                    raise FileNotFoundError
                descriptor = os.open(path, access)
                stack.callback(os.close, descriptor)
            except OSError:
                raise OutOfReach("it belongs to another host, container or user") from None
            if os.fstat(descriptor).st_size != self.bytes_of(place):
                raise OutOfReach("it is not of the size that it claims")
            yield descriptor

    def _by_head(self, block: Blocks) -> Blocks:
        return block.reshape(self.layout.layers, -1, self.layout.head_bytes)


def _as_blocks(mapping: mmap.mmap, blocks: int) -> Blocks:
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8).reshape(blocks, -1)


def _name(place: SharedPool) -> str:
    return f"cleave-kv-{place.token.hex()}"
