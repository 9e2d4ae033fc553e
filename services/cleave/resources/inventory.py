"""The GPUs that the NVIDIA driver shows to this process, as CUDA_VISIBLE_DEVICES has it."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pydantic import BaseModel

from cleave.ops.device import DeviceError
from cleave.ops.gpu.driver import api as cuda

_DRIVER = "libcuda.so.1"
_NO_GPU = (34, 100)  # what cuInit says when it is a linker's stub, and when it sees no device
_BAD_LIST = (100, 101)  # and when CUDA_VISIBLE_DEVICES begins with no GPU's name, or names one twice
_HIDING = ("", "-1", "nodevfiles", "none", "void")  # how people, Slurm and containers hide all GPUs on purpose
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
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        answer = subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=_PATIENCE, check=True).stdout
    except subprocess.SubprocessError:
        return Inventory(fault="The NVIDIA driver hangs or crashes when it is asked for its GPUs.")
    # Libraries that stand between a container and its driver may print too.
    return Inventory.model_validate_json(answer.split(b"\0")[-2])


def _ask_driver(wanted: Sequence[int]) -> Inventory:
    library, count, version = ctypes.CDLL(_DRIVER), ctypes.c_int(), ctypes.c_int()
    status, visible = library.cuInit(0), os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if status in _BAD_LIST and visible.strip().lower() not in _HIDING:
        return Inventory(fault=f"CUDA_VISIBLE_DEVICES={visible!r} is not a list of this host's GPUs, each named once.")
    if status in _NO_GPU:
        return Inventory()
    if status:
        library.cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
        return Inventory(fault=f"The NVIDIA driver does not start: {(text.value or b'').decode()} (error {status}).")
    library.cuDeviceGetCount(ctypes.byref(count))
    library.cuDriverGetVersion(ctypes.byref(version))
    with ThreadPoolExecutor() as pool:
        gpus = tuple(pool.map(partial(_describe, count.value), dict.fromkeys(wanted or range(count.value))))
    return Inventory(gpus=gpus, cuda=(version.value // 1000, version.value % 1000 // 10))


def _describe(count: int, index: int) -> Gpu:
    if index >= count:
        return Gpu(index=index, fault=f"--gpu-ids counts from 0, and this process sees {count}")
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    try:
        driver = cuda.Driver(index)
        driver("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        capability = driver.attribute(cuda.CAPABILITY_MAJOR), driver.attribute(cuda.CAPABILITY_MINOR)
        return Gpu(index=index, name=driver.device_name(), capability=capability, free=free.value, total=total.value)
    except DeviceError as error:
        return Gpu(index=index, fault=error.message)


if __name__ == "__main__":
    print(f"\0{_ask_driver([int(word) for word in sys.argv[1:]]).model_dump_json()}\0")
