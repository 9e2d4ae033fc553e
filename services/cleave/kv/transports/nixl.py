"""Reads a sender's pool through NIXL, by RDMA and GPU-direct where the hardware has them. Nothing is encrypted.

A read cannot be called back: when a frozen sender wakes, its bytes still arrive. So they go to a slot beside the pool,
and a slot whose read was given up stays out of use until that read has ended.
"""

import mmap
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import accumulate
from threading import Lock
from typing import Any

import numpy as np
from nixl_cu12 import _bindings as nixl  # its Python wrapper makes the progress thread spin on a whole core

from cleave.errors import StartupError
from cleave.kv.host import HostMemory
from cleave.kv.memory import OutOfReach, Shard
from cleave.kv.transports.base import Copy, DirectTransport, TransferError
from cleave.ops.device import Buffer, DeviceError
from cleave.settings import Settings
from cleave.v1.prefill_pb2 import NixlRegion, SharedPool

_SLOTS = 8
_READ_SECONDS = 3.0  # less than a sender waits, so that frames can still take over from a first read
_POLL_SECONDS = 0.0002
_GPU_SEGMENT = nixl.VRAM_SEG
_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(kind for kind in vars(nixl).values() if isinstance(kind, type) and issubclass(kind, Exception)),
)
_START_ERRORS: tuple[type[Exception], ...] = (*_ERRORS, DeviceError)

Piece = tuple[int, int, int]  # address, size, GPU


@dataclass
class _Read:
    request: int
    slot: Buffer
    given_up: bool = False


class Nixl(DirectTransport[Any, NixlRegion]):
    name = "nixl"
    handle_bytes = 8 << 20

    def __init__(self, memory: Any, settings: Settings, *, receiving: bool) -> None:
        """A receiver shows NIXL only its slots, and a sender only its pool."""
        super().__init__(memory)
        on_host = isinstance(memory, HostMemory)
        self._segment = nixl.DRAM_SEG if on_host else _GPU_SEGMENT
        self._gpus = [0 if on_host else settings.gpu_of(rank) for rank in range(len(memory.shards))]
        self._name = secrets.token_hex(16)
        self._lock = Lock()  # of the following
        self._slots: list[Buffer] = []
        self._reads: dict[str, _Read] = {}  # at most one for each sender
        self._known: set[str] = set()
        try:
            config = nixl.nixlAgentConfig()
            config.useProgThread, config.pthrDelay, config.syncMode = True, 100_000, nixl.NIXL_THREAD_SYNC_STRICT
            self._agent = nixl.nixlAgent(self._name, config)
            self._agent.createBackend("UCX", {})
            self._shown = [self._make_slots()] if receiving else [_buffer(shard.memory) for shard in memory.shards]
            regions = [(each.address, each.size, gpu, "") for each, gpu in zip(self._shown, self._gpus, strict=False)]
            self._agent.registerMem(nixl.nixlRegDList(self._segment, regions), [])
            self._metadata = self._agent.getLocalMD()
        except _START_ERRORS as error:
            raise StartupError(f"--kv-transport nixl cannot start: {error}. NIXL's own log above says why.") from None

    def describe(self, place: SharedPool) -> None:
        for shard, buffer, gpu in zip(place.shards or [place], self._shown, self._gpus, strict=True):
            shard.nixl.agent, shard.nixl.address, shard.nixl.gpu = self._name, buffer.address, gpu
        _first(place).metadata = self._metadata

    @contextmanager
    def open(self, place: SharedPool) -> Iterator[Copy]:
        if not (sender := _first(place)).agent:
            raise OutOfReach("it was not started with --kv-transport nixl")
        try:
            with self._reading(sender, [(sender.address, 16, sender.gpu)]):
                pass
        except TransferError as error:
            raise OutOfReach(str(error)) from None
        whole = SharedPool.FromString(place.SerializeToString())
        for shard in whole.shards:
            shard.nixl.metadata = sender.metadata
        try:
            with super().open(whole) as copy:
                yield copy
        finally:
            with self._lock:
                self._reap()
                if sender.agent not in self._reads:
                    self._disconnect(sender.agent)

    def _open_shard(self, place: SharedPool) -> nullcontext[NixlRegion]:
        return nullcontext(place.nixl)

    def _pull(self, shards: list[Shard[NixlRegion]], theirs: Sequence[int], blocks: Sequence[int]) -> None:
        sizes = [self.memory.layout.shard_bytes(len(shard.heads)) for shard in shards]
        pieces = [
            (shard.memory.address + block * size, size, shard.memory.gpu)
            for shard, size in zip(shards, sizes, strict=True)
            for block in theirs
        ]
        with self._reading(shards[0].memory, pieces) as slot:
            offset = 0
            for shard, size in zip(shards, sizes, strict=True):
                self._unload(Shard(shard.heads, slot.part(offset, len(blocks) * size)), blocks)
                offset += len(blocks) * size

    def _make_slots(self) -> Buffer:
        memory, size = self.memory, max(self.handle_bytes, self.memory.block_bytes)
        if isinstance(memory, HostMemory):
            area = Buffer.of(np.frombuffer(mmap.mmap(-1, _SLOTS * size, mmap.MAP_PRIVATE), np.uint8))
        else:
            from cleave.kv.transports.cuda_ipc import CudaIpc  # Triton is installed only for GPUs

            area = memory.device.allocate(_SLOTS * size)
            self._gather = CudaIpc(memory).gather
        self._slots += [area.part(slot * size, size) for slot in range(_SLOTS)]
        self._slot_bytes = size
        return area

    def _unload(self, shard: Shard[Buffer], blocks: Sequence[int]) -> None:
        if isinstance(self.memory, HostMemory):
            for block, piece in zip(blocks, shard.memory.view().reshape(len(blocks), -1), strict=True):
                self.memory.write_heads(block, shard.heads, piece)
        else:
            self._gather([shard], range(len(blocks)), blocks)

    @contextmanager
    def _reading(self, sender: NixlRegion, pieces: list[Piece]) -> Iterator[Buffer]:
        """A slot that holds the pieces, end to end."""
        if sum(size for _, size, _ in pieces) > self._slot_bytes:
            raise TransferError("a handle names more than NIXL reads at once")
        deadline, read = time.monotonic() + _READ_SECONDS, None
        try:
            while not ((read := read or self._begin(sender, pieces)) and self._has_arrived(read)):
                if time.monotonic() > deadline:
                    if read:
                        read.given_up = True
                    raise TransferError(f"NIXL has read nothing for {_READ_SECONDS:g} s")
                time.sleep(_POLL_SECONDS)
        except _ERRORS as error:
            with self._lock:
                if read:
                    self._end(sender.agent)
                if sender.agent not in self._reads:
                    self._disconnect(sender.agent)
            raise TransferError(f"NIXL has failed with {error}") from None
        try:
            yield read.slot
        finally:
            with self._lock:
                self._end(sender.agent)

    def _begin(self, sender: NixlRegion, pieces: list[Piece]) -> _Read | None:
        """None while all slots are in use, or the sender's last read goes on."""
        with self._lock:
            self._reap()
            if sender.agent in self._reads or not self._slots:
                return None
            if sender.agent not in self._known:
                self._agent.loadRemoteMD(sender.metadata)
                self._known.add(sender.agent)
            starts = accumulate((size for _, size, _ in pieces), initial=self._slots[-1].address)
            here = [(start, size, self._gpus[0]) for start, (_, size, _) in zip(starts, pieces, strict=False)]
            sides = (nixl.nixlXferDList(self._segment, side) for side in (here, pieces))
            request = self._agent.createXferReq(nixl.NIXL_READ, *sides, sender.agent, "", [])
            read = self._reads[sender.agent] = _Read(request, self._slots.pop())
            try:
                self._agent.postXferReq(request, "")
            except _ERRORS:
                self._end(sender.agent)
                raise
            return read

    def _has_arrived(self, read: _Read) -> bool:
        return bool(self._agent.getXferStatus(read.request) == nixl.NIXL_SUCCESS)

    # Under the lock:

    def _reap(self) -> None:
        for sender, read in list(self._reads.items()):
            with suppress(*_ERRORS):  # the connection has broken, so nothing more arrives
                if not (read.given_up and self._has_arrived(read)):
                    continue
            self._end(sender)
            self._disconnect(sender)

    def _end(self, sender: str) -> None:
        read = self._reads.pop(sender)
        self._slots.append(read.slot)
        with suppress(*_ERRORS):
            self._agent.releaseXferReq(read.request)

    def _disconnect(self, sender: str) -> None:
        """Never under a read, which NIXL would then report as failed while it goes on."""
        if sender in self._known:
            self._known.remove(sender)
            with suppress(*_ERRORS):
                self._agent.invalidateRemoteMD(sender)


def _first(place: SharedPool) -> NixlRegion:
    return (place.shards or [place])[0].nixl


def _buffer(memory: Any) -> Buffer:
    return memory if isinstance(memory, Buffer) else Buffer.of(memory)
