"""Allocates a rank's KV pool where its model runs, and lists the transports that can fill it."""

import logging
from typing import Any

from cleave.checkpoint.progress import readable
from cleave.errors import StartupError
from cleave.kv.host import HostMemory
from cleave.kv.memory import KVMemory
from cleave.kv.transports.base import Transport
from cleave.kv.transports.frames import Frames
from cleave.kv.transports.shared_memory import SharedMemory
from cleave.ops.base import KVLayout
from cleave.ops.device import Device, DeviceError
from cleave.settings import Settings

log = logging.getLogger(__name__)


def allocate_memory(
    layout: KVLayout, blocks: int, device: Device | None, *, first_head: int = 0, shared: bool
) -> KVMemory:
    """`layout` has this rank's heads. Other processes can reach only a `shared` pool."""
    if device is None:
        return HostMemory(layout, blocks, first_head=first_head, shared=shared)
    from cleave.kv.gpu import GpuMemory  # Triton is installed only for GPUs

    try:
        return GpuMemory(layout, blocks, device, first_head=first_head, shared=shared)
    except DeviceError as error:
        raise StartupError(
            f"Cannot allocate a KV pool of {readable(blocks * layout.block_bytes)} on the {device.name}: {error} "
            "Lower --gpu-memory-utilization or --kv-cache-memory-bytes, or stop what else uses the GPU."
        ) from None


def transports_for(memory: Any, settings: Settings, *, receiving: bool) -> list[Transport[Any]]:
    """Best first. The last must reach any sender. A sender has all that a receiver may choose, but NIXL unasked."""
    transports: list[Transport[Any]] = []
    if settings.kv_transport == "nixl":
        transports.append(_nixl(memory, settings, receiving=receiving))
    if settings.kv_transport == "auto" or not receiving:
        if isinstance(memory, HostMemory):
            transports.append(SharedMemory(memory))
        else:
            from cleave.kv.transports.cuda_ipc import CudaIpc

            transports.append(CudaIpc(memory))
    return [*transports, Frames(memory)]


def _nixl(memory: KVMemory, settings: Settings, *, receiving: bool) -> Transport[Any]:
    try:
        from cleave.kv.transports.nixl import Nixl
    except ImportError as error:
        raise StartupError(
            f"--kv-transport nixl needs `pip install 'cleave-serve[nixl]'`, on Linux: {error}."
        ) from None
    if not receiving:
        log.warning("NIXL neither encrypts nor authenticates: whoever reaches this host can read and write its KV.")
    return Nixl(memory, settings, receiving=receiving)
