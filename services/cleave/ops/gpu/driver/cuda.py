"""A real GPU. The tensor library holds its memory and streams; the rest goes to the driver, whatever the library."""

import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_size_t, c_uint64, c_void_p

from cleave.ops.device import Buffer, Device, DeviceError, Event, Launch, Library, Stream
from cleave.ops.gpu.driver import api as cuda
from cleave.ops.gpu.driver.compiler import variant_of
from cleave.ops.gpu.driver.launcher import KernelLauncher

_SHARED = struct.Struct("<64sQQ")  # an allocation's IPC handle, and a buffer's offset and size in it
_WITHOUT_TIMING = 2
_NOT_BLOCKING = 1
_RELAXED_CAPTURE = 2
_UNIFIED_MEMORY = 4
_PORTABLE_AND_MAPPED = 3
_ENABLE_PEER_ACCESS = 1

_main_streams: dict[tuple[str, int], Stream] = {}  # by library and GPU


class _Owned:
    """A driver's object, given back when the last reference to this goes."""

    def __init__(self, driver: cuda.Driver, handle: c_void_p, release: str) -> None:
        self.handle = handle
        weakref.finalize(self, _release, driver, release, handle).atexit = False


def _release(driver: cuda.Driver, call: str, handle: c_void_p) -> None:
    with suppress(DeviceError):  # a broken context refuses every call, and whoever used it has heard why
        driver(call, handle)


class CudaEvent(Event):
    def __init__(self, driver: cuda.Driver) -> None:
        self._driver = driver
        self.event = _Owned(driver, driver.make("cuEventCreate", _WITHOUT_TIMING), "cuEventDestroy_v2")

    def done(self) -> bool:
        return not self._driver("cuEventQuery", self.event.handle, allowing=cuda.NOT_READY)

    def wait(self) -> None:
        self._driver("cuEventSynchronize", self.event.handle)


class CudaStream(Stream):
    def __init__(self, driver: cuda.Driver, launcher: KernelLauncher, library: Library) -> None:
        self._driver = driver
        self._launcher = launcher
        handle, self.owner = library.stream()
        self.handle = c_void_p(handle)

    def copy(self, target: Buffer, source: Buffer) -> None:
        addresses = c_uint64(target.part(0, source.size).address), c_uint64(source.address)
        if source.size:
            self._driver("cuMemcpyAsync", *addresses, c_size_t(source.size), self.handle)

    def copy_rows(
        self, target: Buffer, target_pitch: int, source: Buffer, source_pitch: int, size: int, rows: int
    ) -> None:
        if size and rows:
            sides = (
                cuda.CopySide(
                    memory_type=_UNIFIED_MEMORY, address=buffer.part(0, (rows - 1) * pitch + size).address, pitch=pitch
                )
                for buffer, pitch in ((source, source_pitch), (target, target_pitch))
            )
            self._driver("cuMemcpy2DAsync_v2", byref(cuda.Copy2D(*sides, size, rows)), self.handle)

    def launch(self, launch: Launch) -> None:
        self._launcher.launch(launch, self.handle)

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        driver = self._driver
        self._launcher.prepare(map(variant_of, launches))
        # On a stream of its own, or it would swallow what other threads put on this one meanwhile.
        aside = _Owned(driver, driver.make("cuStreamCreate", _NOT_BLOCKING), "cuStreamDestroy_v2")
        driver("cuStreamBeginCapture_v2", aside.handle, _RELAXED_CAPTURE)
        for launch in launches:
            self._launcher.launch(launch, aside.handle)
        driver("cuStreamEndCapture", aside.handle, byref(handle := c_void_p()))
        drawn = _Owned(driver, handle, "cuGraphDestroy")
        ready = _Owned(
            driver, driver.make("cuGraphInstantiateWithFlags", drawn.handle, c_uint64()), "cuGraphExecDestroy"
        )
        driver("cuGraphUpload", ready.handle, self.handle)

        def replay(_buffers: Sequence[Launch] = launches) -> None:
            driver("cuGraphLaunch", ready.handle, self.handle)

        return replay

    def mark(self) -> Event:
        mark = CudaEvent(self._driver)
        self._driver("cuEventRecord", mark.event.handle, self.handle)
        return mark

    def after(self, event: Event) -> None:
        assert isinstance(event, CudaEvent)
        self._driver("cuStreamWaitEvent", self.handle, event.event.handle, 0)


class CudaDevice(Device):
    def __init__(self, library: Library, index: int) -> None:
        self._driver = driver = cuda.Driver(index)
        capability = 10 * driver.attribute(cuda.CAPABILITY_MAJOR) + driver.attribute(cuda.CAPABILITY_MINOR)
        self._launcher = KernelLauncher(driver, capability)
        self.name, self.architecture = driver.device_name(), f"sm_{capability}"
        self.processors, self.grain = driver.attribute(cuda.PROCESSORS), 1 << 10
        self.library = library
        # The library hands what one engine drops to the next, which is safe only if they queue on the same stream.
        self.main = _main_streams.setdefault((library.name, index), self.stream())

    def pinned(self, size: int) -> Buffer:
        address = self._driver.make("cuMemHostAlloc", c_size_t(max(size, 1)), _PORTABLE_AND_MAPPED)
        return Buffer(address.value or 0, size, _Owned(self._driver, address, "cuMemFreeHost"))

    def memory(self) -> tuple[int, int]:
        self._driver("cuMemGetInfo_v2", byref(free := c_size_t()), byref(total := c_size_t()))
        return free.value, total.value

    def stream(self) -> Stream:
        return CudaStream(self._driver, self._launcher, self.library)

    def prepare(self, launches: Sequence[Launch]) -> None:
        self._launcher.prepare(map(variant_of, launches))

    def share(self, buffer: Buffer) -> bytes:
        base = self._allocation(buffer.address).address
        self._driver("cuIpcGetMemHandle", byref(handle := cuda.IpcHandle()), c_uint64(base))
        return _SHARED.pack(bytes(handle), buffer.address - base, buffer.size)

    @contextmanager
    def open(self, shared: bytes) -> Iterator[Buffer]:
        if len(shared) != _SHARED.size:
            raise DeviceError("This is no CUDA IPC handle.")
        handle, offset, size = _SHARED.unpack(shared)
        base = self._driver.make("cuIpcOpenMemHandle_v2", cuda.IpcHandle.from_buffer_copy(handle), _ENABLE_PEER_ACCESS)
        try:
            whole = self._allocation(base.value or 0)
            if offset + size > whole.size:
                raise DeviceError("The shared buffer lies outside its allocation.")
            yield whole.part(offset, size)
        finally:
            _release(self._driver, "cuIpcCloseMemHandle", base)

    def _allocation(self, address: int) -> Buffer:
        self._driver("cuMemGetAddressRange_v2", byref(base := c_uint64()), byref(size := c_size_t()), c_uint64(address))
        return Buffer(base.value, size.value, None)
