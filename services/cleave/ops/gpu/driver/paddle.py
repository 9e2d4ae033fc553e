"""The `Library` on Paddle."""

import paddle

from cleave.ops.device import Buffer, DeviceError, Library
from cleave.ops.paddle_tensors import use_place


class PaddleLibrary(Library):
    name = "paddle"

    def __init__(self, gpu: int | None) -> None:
        """With None, it holds host memory."""
        self._place = paddle.CPUPlace() if gpu is None else paddle.CUDAPlace(gpu)
        use_place(gpu)

    def allocate(self, size: int) -> Buffer:
        try:
            tensor = paddle.empty([max(size, 1)], "uint8", device=self._place)  # an empty tensor has no address
        except MemoryError as error:
            raise DeviceError(f"The GPU is out of memory: {size:,} more bytes cannot be allocated.") from error
        return Buffer(tensor.data_ptr(), size, tensor)

    def stream(self) -> tuple[int, object]:
        stream = paddle.device.Stream(self._place)  # one that does not wait for the default stream
        return stream.stream_base.cuda_stream, stream

    def release(self) -> None:
        # Paddle visits every selected GPU, which would leave a context on each.
        paddle.set_flags({"FLAGS_selected_gpus": str(self._place.get_device_id())})
        paddle.device.cuda.empty_cache()
