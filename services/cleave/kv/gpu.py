"""A KV pool on a GPU. Blocks come and go on a stream of their own: by CUDA IPC, or through a pinned buffer."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Lock

import numpy as np

from cleave.kv.memory import Blocks, Frame, Memory, OutOfReach, Shard, Source
from cleave.ops.base import KVLayout
from cleave.ops.device import Buffer, Device, DeviceError, Event
from cleave.ops.gpu.kv import Strided, move_blocks
from cleave.v1.prefill_pb2 import SharedPool

log = logging.getLogger(__name__)

_HEADER_BYTES = 1024  # holds the token, and keeps the blocks aligned
_STAGING_BYTES = 8 << 20
_MOVES = 4096  # blocks in one launch


class GpuMemory(Memory[Buffer, Buffer]):
    """Not zeroed."""

    pull_bytes = 1 << 30

    def __init__(self, layout: KVLayout, blocks: int, device: Device, *, first_head: int = 0, shared: bool) -> None:
        super().__init__(layout, blocks, first_head)
        self._device = device
        self._stream = device.stream()
        self._lock = Lock()  # of the stream and the buffers below
        self._moves = device.allocate(_MOVES * 8)  # int32 [blocks, source and target]
        self._staging = device.pinned(max(_STAGING_BYTES, layout.block_bytes))
        pool = device.allocate(_HEADER_BYTES + blocks * layout.block_bytes)
        self._shards.append(Shard(self._heads_of(self.place), pool.part(_HEADER_BYTES)))
        device.main.copy(pool.part(0, len(self.place.token)), Buffer.of(np.frombuffer(self.place.token, np.uint8)))
        # Also ends what the main stream still does in memory that has just been allocated again.
        device.main.mark().wait()
        own = self._strided(self._shards[0], 0)
        device.prepare([move_blocks(own, own, self._moves, 1, self._layers, self._head_bytes)])
        if shared:
            try:
                self.place.ipc_handle, self.place.boot_id = device.share(pool), _boot_id()
            except DeviceError as error:
                log.warning("The KV pool cannot be shared, so its blocks will go as frames: %s", error)

    def join(self, place: SharedPool) -> None:
        super().join(place)
        if self._staging.size < self.block_bytes:
            self._staging = self._device.pinned(self.block_bytes)

    def mark(self) -> Event:
        return self._device.main.mark()

    def copy_block(self, source: int, target: int) -> None:
        for shard in self._shards:
            self._device.main.copy(self._block(shard, target), self._block(shard, source))
        if len(self._shards) > 1:
            self.mark().wait()  # the other ranks' next step is not on this stream

    def read(self, blocks: Sequence[int]) -> Blocks:
        whole = np.empty((len(blocks), self.block_bytes), np.uint8)
        for some, staged in self._stages(len(blocks)):
            with self._lock:
                with self._copying():
                    self._stage(blocks[some], self._distinct_shards(), outward=True)
                whole[some] = staged
        return whole

    def write(self, blocks: Sequence[int], frames: Iterable[Frame | Blocks]) -> None:
        frames = list(frames)
        for some, staged in self._stages(len(blocks)):
            with self._lock, self._copying():
                for row, frame in zip(staged, frames[some], strict=True):
                    row[:] = np.frombuffer(frame, np.uint8)
                self._stage(blocks[some], self._shards, outward=False)

    def pull(self, source: Source[Buffer], theirs: Sequence[int], blocks: Sequence[int]) -> None:
        pairs = np.array([theirs, blocks], np.int32).T
        for first in range(0, len(pairs), _MOVES):
            some = pairs[first : first + _MOVES]
            with self._lock, self._copying():
                staged = self._staging.part(0, some.nbytes)
                staged.view(np.int32)[:] = some.ravel()
                self._stream.copy(self._moves.part(0, staged.size), staged)
                for shard in source.shards:
                    self._move(shard, len(some))

    def _move(self, theirs: Shard[Buffer], count: int) -> None:
        for mine in self._shards:
            here, there = mine.overlap(theirs.heads)
            if size := (here.stop - here.start) * self._head_bytes:
                target, source = self._strided(mine, here.start), self._strided(theirs, there.start)
                self._stream.launch(move_blocks(target, source, self._moves, count, self._layers, size))

    def _stages(self, count: int) -> Iterator[tuple[slice, Blocks]]:
        """Cuts `count` blocks into runs that fit the pinned buffer, and gives each one's place there."""
        size = self.block_bytes
        for first in range(0, count, most := self._staging.size // size):
            some = min(most, count - first)
            yield slice(first, first + some), self._staging.part(0, some * size).view().reshape(some, size)

    def _stage(self, blocks: Sequence[int], shards: Iterable[Shard[Buffer]], *, outward: bool) -> None:
        """Queues copies between the pinned buffer's whole blocks and the shards. They take none of the GPU's cores."""
        pitch = len(self._heads) * self._head_bytes
        for shard in shards:
            size = len(shard.heads) * self._head_bytes
            for index, block in enumerate(blocks):
                host = self._staging.part(index * self.block_bytes + shard.heads.start * self._head_bytes), pitch
                gpu = self._block(shard, block), size
                target, source = (host, gpu) if outward else (gpu, host)
                self._stream.copy_rows(*target, *source, size, self._layers)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        """What was queued inside has run when this ends, even in an error."""
        try:
            yield
        finally:
            self._stream.mark().wait()

    def _block(self, shard: Shard[Buffer], block: int) -> Buffer:
        size = self._layers * len(shard.heads) * self._head_bytes
        return shard.memory.part(block * size, size)

    def _strided(self, shard: Shard[Buffer], head: int) -> Strided:
        return Strided(shard.memory.part(head * self._head_bytes), len(shard.heads) * self._head_bytes)

    @contextmanager
    def _open(self, place: SharedPool) -> Iterator[Buffer]:
        if not place.ipc_handle:
            raise OutOfReach("it is not shared by CUDA IPC")
        if place.boot_id != _boot_id():
            raise OutOfReach("it is on another host")
        with ExitStack() as stack:
            try:
                pool = stack.enter_context(self._device.open(place.ipc_handle))
            except DeviceError as error:
                raise OutOfReach(str(error).rstrip(".")) from None
            # A handle names a process by its id, which in another container is a stranger's.
            if pool.size != _HEADER_BYTES + self._bytes_of(place) or self._token(pool) != place.token:
                raise OutOfReach("its handle opens other memory")
            yield pool.part(_HEADER_BYTES)

    _map = _open

    def _token(self, pool: Buffer) -> bytes:
        token = self._staging.part(0, len(self.place.token))
        with self._lock:
            with self._copying():
                self._stream.copy(token, pool.part(0, token.size))
            return token.view().tobytes()


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
