"""A KV pool on a GPU. Blocks come and go on a stream of their own, beside the model's."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import RLock

import numpy as np

from cleave.kv.memory import Blocks, Frame, Memory, OutOfReach, Shard
from cleave.ops.base import KVLayout
from cleave.ops.device import Buffer, Device, DeviceError, Event, Stream
from cleave.v1.prefill_pb2 import SharedPool

log = logging.getLogger(__name__)

_HEADER_BYTES = 1024  # holds the token, and keeps the blocks aligned
_STAGING_BYTES = 8 << 20


class GpuMemory(Memory[Buffer]):
    """Not zeroed."""

    def __init__(self, layout: KVLayout, blocks: int, device: Device, *, first_head: int = 0, shared: bool) -> None:
        super().__init__(layout, blocks, first_head)
        self.device = device
        self._stream = device.stream()
        self._lock = RLock()  # of the stream and the pinned buffer
        self._staging = device.pinned(max(_STAGING_BYTES, layout.block_bytes))
        pool = device.allocate(_HEADER_BYTES + blocks * layout.block_bytes)
        self.shards.append(Shard(self.heads_of(self.place), pool.part(_HEADER_BYTES)))
        device.main.copy(pool.part(0, len(self.place.token)), Buffer.of(np.frombuffer(self.place.token, np.uint8)))
        # Also ends what the main stream still does in memory that has just been allocated again.
        device.main.mark().wait()
        if shared:
            try:
                self.place.ipc_handle, self.place.boot_id = device.share(pool), _boot_id()
            except DeviceError as error:
                log.warning("The KV pool cannot be shared, so its blocks will go as frames: %s", error)

    def join(self, place: SharedPool) -> None:
        super().join(place)
        if self._staging.size < self.block_bytes:
            self._staging = self.device.pinned(self.block_bytes)

    @contextmanager
    def map(self, place: SharedPool) -> Iterator[Buffer]:
        if not place.ipc_handle:
            raise OutOfReach("it is not shared by CUDA IPC")
        if place.boot_id != _boot_id():
            raise OutOfReach("it is on another host")
        with ExitStack() as stack:
            try:
                pool = stack.enter_context(self.device.open(place.ipc_handle))
            except DeviceError as error:
                raise OutOfReach(str(error).rstrip(".")) from None
            # A handle names a process by its id, which in another container is a stranger's.
            if pool.size != _HEADER_BYTES + self.bytes_of(place) or self._token(pool) != place.token:
                raise OutOfReach("its handle opens other memory")
            yield pool.part(_HEADER_BYTES)

    def mark(self) -> Event:
        return self.device.main.mark()

    def copy_block(self, source: int, target: int) -> None:
        for shard in self.shards:
            self.device.main.copy(self._block(shard, target), self._block(shard, source))
        if len(self.shards) > 1:
            self.mark().wait()  # the other ranks' next step is not on this stream

    def read_into(self, blocks: Sequence[int], rows: Iterable[Blocks]) -> None:
        rows = list(rows)
        for some in self._stages(len(blocks)):
            with self._lock:
                with self.copying(len(blocks[some]) * self.block_bytes) as (_, staged):
                    self._stage(blocks[some], self._distinct_shards(), outward=True)
                for row, block in zip(rows[some], staged.view().reshape(-1, self.block_bytes), strict=True):
                    row[:] = block

    def write(self, blocks: Sequence[int], frames: Iterable[Frame | Blocks]) -> None:
        frames = list(frames)
        for some in self._stages(len(blocks)):
            with self.copying(len(blocks[some]) * self.block_bytes) as (_, staged):
                for row, frame in zip(staged.view().reshape(-1, self.block_bytes), frames[some], strict=True):
                    row[:] = np.frombuffer(frame, np.uint8)
                self._stage(blocks[some], self.shards, outward=False)

    @contextmanager
    def copying(self, size: int) -> Iterator[tuple[Stream, Buffer]]:
        """The stream and `size` pinned bytes. What was queued inside has run when this ends, even in an error."""
        with self._lock:
            try:
                yield self._stream, self._staging.part(0, size)
            finally:
                self._stream.mark().wait()

    def _stages(self, count: int) -> list[slice]:
        """Cuts `count` blocks into runs that fit the pinned buffer."""
        most = self._staging.size // self.block_bytes
        return [slice(first, first + most) for first in range(0, count, most)]

    def _stage(self, blocks: Sequence[int], shards: Iterable[Shard[Buffer]], *, outward: bool) -> None:
        """Queues copies between the pinned buffer's whole blocks and the shards. They take none of the GPU's cores."""
        head, whole = self.layout.head_bytes, self.block_bytes
        for shard in shards:
            size = len(shard.heads) * head
            for index, block in enumerate(blocks):
                host = self._staging.part(index * whole + shard.heads.start * head), len(self.heads) * head
                gpu = self._block(shard, block), size
                target, source = (host, gpu) if outward else (gpu, host)
                self._stream.copy_rows(*target, *source, size, self.layout.layers)

    def _block(self, shard: Shard[Buffer], block: int) -> Buffer:
        size = self.layout.shard_bytes(len(shard.heads))
        return shard.memory.part(block * size, size)

    def _token(self, pool: Buffer) -> bytes:
        with self._lock:
            with self.copying(len(self.place.token)) as (stream, token):
                stream.copy(token, pool.part(0, token.size))
            return token.view().tobytes()


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
