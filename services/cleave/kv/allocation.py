"""Allocates a rank's KV pool where its model runs, and lists the transports that can fill it."""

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


def transports_for(memory: Any) -> list[Transport[Any]]:
    """Best first. The last must reach any sender."""
    if isinstance(memory, HostMemory):
        return [SharedMemory(memory), Frames(memory)]
    from cleave.kv.transports.cuda_ipc import CudaIpc

    return [CudaIpc(memory), Frames(memory)]
