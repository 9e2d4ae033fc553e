"""The `Library` on torch, for hosts that have no CUDA build of Paddle."""

import torch

from cleave.ops.device import Buffer, DeviceError, Library


class TorchLibrary(Library):
    name = "torch"

    def __init__(self, gpu: int | None) -> None:
        """With None, it holds host memory."""
        self._place = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        if gpu is not None:
            torch.cuda.set_device(gpu)  # or torch would also take a context on GPU 0

    def allocate(self, size: int) -> Buffer:
        try:
            tensor = torch.empty(max(size, 1), dtype=torch.uint8, device=self._place)  # an empty tensor has no address
        except torch.OutOfMemoryError as error:
            raise DeviceError(f"The GPU is out of memory: {size:,} more bytes cannot be allocated.") from error
        return Buffer(tensor.data_ptr(), size, tensor)

    def stream(self) -> tuple[int, object]:
        stream = torch.cuda.Stream(self._place)
        return stream.cuda_stream, stream

    def release(self) -> None:
        torch.cuda.empty_cache()
