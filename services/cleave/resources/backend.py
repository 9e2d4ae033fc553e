"""Opens the backend, the GPU and the tensor library that the settings name."""

import gc
import os

from cleave.errors import StartupError
from cleave.ops.base import Ops
from cleave.ops.device import Device, DeviceError, Library
from cleave.ops.group import Group
from cleave.resources.builds import choose_build, interpreting
from cleave.settings import Settings

_on_gpus: dict[str, Library] = {}  # the libraries that this process has opened, by name


def make_ops(settings: Settings, model_key: str, *, role: str, group: Group | None = None) -> Ops:
    """`role` is "prefill", "decode" or "offline". Packed weights are kept under `model_key`.

    A device that is still "auto" here means the CPU: `allotment` settles it before a worker loads.
    """
    rank = group.rank if group else 0
    # Each is imported on its own, since a host need not have Triton, or else need not have Paddle.
    if settings.ops == "tuned" and settings.device == "gpu":
        if settings.quantization == "wint4":
            raise StartupError("--quantization wint4 has no GPU kernels: pass wint8, or --device cpu.")
        from cleave.ops.gpu.ops import GpuOps

        return GpuOps(settings, open_device(settings, rank), group)

    from cleave.ops.paddle_tensors import use_place

    use_place(settings.gpu_of(rank) if settings.device == "gpu" else None)
    if settings.ops == "tuned":
        from cleave.ops.cpu.ops import CpuOps
        from cleave.ops.cpu.targets import host_targets

        return CpuOps(settings, model_key, host_targets()[0], decodes=role != "prefill", group=group)
    if settings.quantization:
        raise StartupError(f"--quantization {settings.quantization} needs --ops tuned: the reference runs in float32.")
    from cleave.ops.reference.ops import ReferenceOps

    return ReferenceOps(group)


def open_device(settings: Settings, rank: int = 0) -> Device:
    """With TRITON_INTERPRET=1, host memory and Triton's interpreter play the GPU."""
    os.environ.setdefault("TRITON_CACHE_DIR", str(settings.cache_folder / "triton"))
    if interpreting():
        from cleave.ops.gpu.driver.interpreter import InterpretedDevice

        return InterpretedDevice(open_library(settings, None))
    from cleave.ops.gpu.driver.cuda import CudaDevice

    gpu = settings.gpu_of(rank)
    try:
        library = open_library(settings, gpu)
        _on_gpus[library.name] = library
        return CudaDevice(library, gpu)
    except (DeviceError, ImportError, OSError, RuntimeError, ValueError) as error:  # as the libraries raise them
        raise StartupError(f"GPU {gpu} cannot be opened: {str(error).strip()} (--device cpu needs none.)") from error


def release_memory() -> None:
    """Gives back the GPU memory of models that this process has dropped, which its library would keep for reuse."""
    for library in list(_on_gpus.values()):
        gc.collect()
        library.release()


def open_library(settings: Settings, gpu: int | None) -> Library:
    """On that GPU, or for None in host memory. Only the library in use has to be installed."""
    if choose_build(settings, cuda=gpu is not None).library == "torch":
        from cleave.ops.gpu.driver.torch import TorchLibrary

        return TorchLibrary(gpu)
    from cleave.ops.gpu.driver.paddle import PaddleLibrary

    return PaddleLibrary(gpu)
