"""The GPUs that the NVIDIA driver shows to this process, as CUDA_VISIBLE_DEVICES has it."""

import ctypes
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel

from cleave.ops.gpu import driver as cuda
from cleave.ops.gpu.device import DeviceError

_DRIVER = "libcuda.so.1"
_NO_GPU = (34, 100)  # what cuInit says when it is a linker's stub, and when it sees no device
_PATIENCE = 120  # seconds; a driver that is not kept loaded takes some for each GPU


class Gpu(BaseModel, frozen=True):
    index: int
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    free: int = 0  # bytes
    total: int = 0
    fault: str = ""  # why it could not be opened, in which case nothing else is known


class Inventory(BaseModel, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    cuda: tuple[int, int] = (0, 0)  # the newest that the driver runs
    fault: str = ""  # why the driver could not be asked


def take_inventory(wanted: Sequence[int]) -> Inventory:
    """Of those GPUs, or of all. Another process asks, as asking takes memory on each and spoils CUDA for forks."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return Inventory()
    command = [sys.executable, "-P", "-m", __name__, *map(str, wanted)]
    try:
        answer = subprocess.run(command, stdout=subprocess.PIPE, timeout=_PATIENCE, check=True).stdout
    except subprocess.SubprocessError:
        return Inventory(fault="The NVIDIA driver hangs or crashes when it is asked for its GPUs.")
    return Inventory.model_validate_json(answer)


def _ask_driver(wanted: Sequence[int]) -> Inventory:
    library, count, version = ctypes.CDLL(_DRIVER), ctypes.c_int(), ctypes.c_int()
    if (status := library.cuInit(0)) in _NO_GPU:
        return Inventory()
    if status:
        library.cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
        return Inventory(fault=f"The NVIDIA driver does not start: {(text.value or b'').decode()} (error {status}).")
    library.cuDeviceGetCount(ctypes.byref(count))
    library.cuDriverGetVersion(ctypes.byref(version))
    with ThreadPoolExecutor() as pool:
        gpus = tuple(pool.map(_describe, dict.fromkeys(wanted or range(count.value))))
    return Inventory(gpus=gpus, cuda=(version.value // 1000, version.value % 1000 // 10))


def _describe(index: int) -> Gpu:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    try:
        driver = cuda.Driver(index)
        driver("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        capability = driver.attribute(cuda.CAPABILITY_MAJOR), driver.attribute(cuda.CAPABILITY_MINOR)
        return Gpu(index=index, name=driver.device_name(), capability=capability, free=free.value, total=total.value)
    except DeviceError as error:
        return Gpu(index=index, fault=error.message)


if __name__ == "__main__":
    print(_ask_driver([int(word) for word in sys.argv[1:]]).model_dump_json())
