"""Sends the blocks themselves, as checksummed ZMQ frames after their handle. It reaches any sender."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext

from xxhash import xxh3_64_intdigest

from cleave.kv.memory import Frame, KVMemory
from cleave.kv.transports.base import Copy, TransferError, Transport
from cleave.v1.prefill_pb2 import Handle, SharedPool


class Frames(Transport[KVMemory]):
    name = "frames"
    handle_bytes = 2 << 20  # they must not pile up for a slow receiver
    lane_bytes = 4 << 20

    async def enclose(self, handle: Handle) -> list[Frame]:
        return await asyncio.to_thread(self._read, handle)

    def open(self, place: SharedPool) -> nullcontext[Copy]:
        return nullcontext(self._write)

    def _read(self, handle: Handle) -> list[Frame]:
        # Frames are copies, so one that is still queued when its lease ends cannot show a block's next owner.
        frames: list[Frame] = [block.data for block in self.memory.read(list(handle.blocks))]
        handle.checksums.extend(_checksums(handle, frames))
        return frames

    def _write(self, handle: Handle, frames: Sequence[Frame], blocks: Sequence[int]) -> None:
        if not len(frames) == len(handle.checksums) == len(blocks):
            raise TransferError("a handle has the wrong number of frames")
        if set(map(len, frames)) != {self.memory.block_bytes} or _checksums(handle, frames) != list(handle.checksums):
            raise TransferError("a frame fails its checksum")
        self.memory.write(blocks, frames)


def _checksums(handle: Handle, frames: Sequence[Frame]) -> list[int]:
    return [xxh3_64_intdigest(frame, seed=place) for place, frame in enumerate(frames, handle.first_block)]
