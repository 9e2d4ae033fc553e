"""Opens the GPU that the settings name, through the tensor library that they name."""

import gc
import os

from cleave.errors import StartupError
from cleave.ops.gpu.device import Device, DeviceError, Library
from cleave.ops.gpu.libraries.builds import choose_build, interpreting
from cleave.settings import Settings

_on_gpus: dict[str, Library] = {}  # the libraries that this process has opened, by name


def open_device(settings: Settings, rank: int = 0) -> Device:
    """With TRITON_INTERPRET=1, host memory and Triton's interpreter play the GPU."""
    os.environ.setdefault("TRITON_CACHE_DIR", str(settings.cache_folder / "triton"))
    if interpreting():
        from cleave.ops.gpu.interpreter import InterpretedDevice

        return InterpretedDevice(open_library(settings, None))
    from cleave.ops.gpu.cuda import CudaDevice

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
        from cleave.ops.gpu.libraries.torch import TorchLibrary

        return TorchLibrary(gpu)
    from cleave.ops.gpu.libraries.paddle import PaddleLibrary

    return PaddleLibrary(gpu)
