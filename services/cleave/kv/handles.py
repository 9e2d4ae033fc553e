"""Writes handles, and checks one before any block is read by it. No socket is touched here."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError
from xxhash import xxh3_64_intdigest

from cleave.kv.memory import Frame, KVMemory, OutOfReach, Source
from cleave.v1.prefill_pb2 import Acknowledgement, Handle, Lease

# One connection's encryption keeps a core busy at a fraction of a GPU's pace, so frames take turns on several.
LANES = 8
MOST_BLOCKS = 4096  # in a handle, which keeps it under 64 KiB


class TransferError(Exception):
    """A hand-off cannot go on. The message says why."""


def write_handle(
    lease: Lease, fingerprint: str, first_block: int, blocks: Sequence[int], memory: KVMemory | None
) -> list[Frame]:
    """One ZMQ message. Given the pool's `memory`, it carries copies of the blocks too."""
    frames = [] if memory is None else [block.data for block in memory.read(blocks)]
    handle = Handle(
        lease=lease.id,
        fingerprint=fingerprint,
        pool=lease.pool.token,
        first_block=first_block,
        blocks=blocks,
        checksums=[xxh3_64_intdigest(frame, seed=place) for place, frame in enumerate(frames, first_block)],
    )
    return [handle.SerializeToString(), *frames]


class Delivery:
    """Fills `blocks` of `memory`, a sequence's blocks from `first_block` on, from one lease's handles in order.

    `source` is the sender's pool; without it the blocks must come as frames.
    """

    def __init__(
        self,
        lease: Lease,
        fingerprint: str,
        source: Source[Any] | None,
        memory: KVMemory,
        first_block: int,
        blocks: Sequence[int],
    ) -> None:
        self._lease = lease
        self._fingerprint = fingerprint
        self._source = source
        self._memory = memory
        self._first_block = first_block
        self._blocks = blocks
        self._copied = 0

    @property
    def complete(self) -> bool:
        return self._copied == len(self._blocks)

    def acknowledgement(self, lane: int = 0, lanes: int = 1) -> bytes:
        next_block = self._first_block + self._copied
        reply = Acknowledgement(lease=self._lease.id, next_block=next_block, frames=self._source is None)
        reply.lane, reply.lanes = lane, lanes
        if self._source is not None:
            reply.handle_blocks = max(1, self._memory.pull_bytes // self._memory.block_bytes)
        return reply.SerializeToString()

    def take(self, message: Sequence[Frame]) -> None:
        handle = self._check(message)
        blocks = self._blocks[self._copied : self._copied + len(handle.blocks)]
        if self._source is None:
            self._memory.write(blocks, message[1:])
        else:
            try:
                self._memory.pull(self._source, list(handle.blocks), blocks)
            except OutOfReach as error:
                raise TransferError(f"the pool cannot be read, as {error}") from None
        self._copied += len(blocks)

    def _check(self, message: Sequence[Frame]) -> Handle:
        try:
            handle = Handle.FromString(bytes(message[0]))
        except DecodeError:
            raise TransferError("a handle cannot be parsed") from None
        if handle.lease != self._lease.id or handle.pool != self._lease.pool.token:
            raise TransferError("a handle belongs to another lease")
        if handle.fingerprint != self._fingerprint:
            raise TransferError("a handle has another fingerprint")
        if handle.first_block != self._first_block + self._copied:
            raise TransferError("a handle is out of order")
        if not 0 < len(handle.blocks) <= len(self._blocks) - self._copied:
            raise TransferError("a handle does not fit the blocks that were asked for")
        if max(handle.blocks) >= (self._source or self._lease.pool).blocks:
            raise TransferError("a block lies outside its pool")
        frames = message[1:]
        if not len(frames) == len(handle.checksums) == (len(handle.blocks) if self._source is None else 0):
            raise TransferError("a handle has the wrong number of frames")
        for place, (frame, checksum) in enumerate(zip(frames, handle.checksums, strict=True), handle.first_block):
            if len(frame) != self._memory.block_bytes or xxh3_64_intdigest(frame, seed=place) != checksum:
                raise TransferError("a frame fails its checksum")
        return handle
