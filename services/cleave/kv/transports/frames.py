"""Sends the blocks themselves, in one ZMQ frame after their handle. It reaches any sender."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from cleave.kv.buffers import borrow
from cleave.kv.memory import Frame, KVMemory
from cleave.kv.transports.base import Copy, TransferError, Transport
from cleave.v1.prefill_pb2 import Handle, SharedPool


class Frames(Transport[KVMemory]):
    name = "frames"
    handle_bytes = 4 << 20  # they must not pile up for a slow receiver
    lane_bytes = 32 << 20
    encloses = True

    def enclose(self, handle: Handle) -> Frame:
        # A copy, so a frame that is still queued when its lease ends cannot show a block's next owner.
        frame = borrow(len(handle.blocks) * self.memory.block_bytes)
        self.memory.read_into(list(handle.blocks), frame.reshape(len(handle.blocks), -1))
        return frame.data

    def open(self, place: SharedPool) -> nullcontext[Copy]:
        return nullcontext(self._write)

    def _write(self, handle: Handle, frames: Sequence[Frame], blocks: Sequence[int]) -> None:
        if list(map(len, frames)) != [len(blocks) * self.memory.block_bytes]:
            raise TransferError("a handle has the wrong frames")
        self.memory.write(blocks, np.frombuffer(frames[0], np.uint8).reshape(len(blocks), -1))
