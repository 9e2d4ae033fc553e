"""`Tensors` as Paddle tensors."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from cleave.ops.base import Floats, KVLayout, Tensor, Tensors

# Paddle is eager for as long as this guard lives. Only the thread that imported Paddle holds it, and that may end.
_EAGER_MODE = paddle.base.framework.global_var._functional_dygraph_context_manager


def use_place(gpu: int | None) -> None:
    """Where new tensors go: that GPU, or the host. Left alone, a build of Paddle for CUDA takes GPU 0."""
    paddle.set_device("cpu" if gpu is None else f"gpu:{gpu}")


def borrow(array: NDArray[Any]) -> paddle.Tensor:
    """A tensor over the array's memory, which lasts as long as this Python object.

    Paddle drops what it was lent under a lock that it also takes with the GIL held. Unmapping a file lets go of the
    GIL, so another thread could then take the two in the other order. Hence Paddle gets a view that owns nothing.
    """
    tensor = paddle.from_dlpack(np.asarray(SimpleNamespace(__array_interface__=array.__array_interface__)))
    tensor.lender = array
    return tensor


def writable(tensor: paddle.Tensor) -> NDArray[Any]:
    """An array over the tensor's memory. NumPy takes that of Paddle 3.2, the last for Arm, as read-only."""
    held = np.from_dlpack(tensor)
    interface = held.__array_interface__ | {"data": (tensor.data_ptr(), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, held=held))


@dataclass(frozen=True, eq=False)
class HostKVCache:
    blocks: paddle.Tensor  # float16 [blocks, layers, kv heads, keys and values, block size * head size]
    layout: KVLayout


class PaddleTensors(Tensors):
    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        tensor: Tensor = paddle.to_tensor(np.ascontiguousarray(array, dtype=np.float32))
        return tensor

    def to_numpy(self, tensor: Any) -> Floats:
        values: Floats = tensor.numpy()
        return values

    def rows(self, tensor: Any) -> int:
        return int(tensor.shape[0])

    def kv_cache(self, memory: NDArray[np.uint8], layout: KVLayout) -> Tensor:
        shape = (len(memory), layout.layers, layout.kv_heads, 2, layout.block_size * layout.head_size)
        return HostKVCache(borrow(memory.view(np.float16).reshape(shape)), layout)
