"""`Group` on the process groups of paddle.distributed: NCCL on GPUs, and gloo in host memory."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Lock
from typing import Any

import paddle
from paddle.base import core

from cleave.errors import StartupError
from cleave.ops.device import Buffer
from cleave.ops.group import Group
from cleave.ops.rendezvous import HOST

_ENVIRONMENT = Lock()  # threads may load models at once


class PaddleGroup(Group):
    def __init__(self, rank: int, size: int, port: int, number: int, gpu: int | None) -> None:
        """Waits for all ranks at the `Rendezvous` on `port`. Paddle wants a new `number` for each of its groups."""
        backend = "ProcessGroupGloo" if gpu is None else "ProcessGroupNCCL"
        if not hasattr(core, backend):
            raise StartupError(f"This build of Paddle has no {backend}, so the tensor-parallel size must be 1.")
        self.rank, self.size, self._gpu = rank, size, gpu
        self._on_stream: AbstractContextManager[Any] = nullcontext()
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        # init_parallel_env() would allow one group in a process's life, and start Paddle's own store.
        with _variables(PADDLE_TRAINER_ID=str(rank), GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=f"={loopback}"):
            store = core.TCPStore(HOST, port, False, 0)
            if gpu is None:
                self._group = core.ProcessGroupGloo.create(store, rank, size, number)
            else:
                paddle.set_device(f"gpu:{gpu}")
                core.CommContextManager.set_device_id(gpu)
                self._group = core.ProcessGroupNCCL.create(store, rank, size, number)
                # NCCL connects at its first exchange, for which it needs the store.
                self._group.all_reduce_on_calc_stream(paddle.zeros([1]), core.ReduceOp.SUM)
                paddle.device.synchronize()

    def run_on(self, stream: int) -> None:
        # For each call, not for good: Paddle keeps a bare pointer to its current stream, and may outlive this one.
        self._on_stream = paddle.device.stream_guard(paddle.device.get_stream_from_external(stream, f"gpu:{self._gpu}"))

    def all_gather(self, target: Buffer, source: Buffer) -> None:
        if self._gpu is None:
            self._group.all_gather_into_tensor(_tensor(target), _tensor(source), True)
        else:
            with self._on_stream:
                self._group.all_gather_into_tensor_on_calc_stream(_tensor(target), _tensor(source))

    def broadcast(self, buffer: Buffer) -> None:
        if self._gpu is None:
            self._group.broadcast(_tensor(buffer), 0, True)
        else:
            with self._on_stream:
                self._group.broadcast_on_calc_stream(_tensor(buffer), 0)

    def merge(self, buffer: Buffer) -> None:
        # A sum of one number and zeros is the same in any order, whether it is taken by floats or by bytes.
        if self._gpu is None:
            self._group.all_reduce(_tensor(buffer), core.ReduceOp.SUM, True)
        else:
            with self._on_stream:
                self._group.all_reduce_on_calc_stream(_tensor(buffer), core.ReduceOp.SUM)


def _tensor(buffer: Buffer) -> Any:
    """A view, not a copy."""
    item = buffer.owner.element_size()
    first = (buffer.address - buffer.owner.data_ptr()) // item
    return buffer.owner._slice(first, first + buffer.size // item)


@contextmanager
def _variables(**values: str) -> Iterator[None]:
    """For the while only: with `cleave.LLM`, the process is the user's."""
    with _ENVIRONMENT:
        before = {name: os.environ[name] for name in values if name in os.environ}
        os.environ.update(values)
        try:
            yield
        finally:
            for name in values:
                del os.environ[name]
            os.environ.update(before)
