"""The calls with which a gateway has a worker read an adapter before it is served."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import grpc

from cleave.adapters.store import open_adapter
from cleave.engine.adapters.pool import AdapterPool
from cleave.errors import AdapterLost, InvalidRequest, StartupError
from cleave.rpc.status import Context, reporting
from cleave.v1.adapters_pb2 import AdapterFacts
from cleave.v1.adapters_pb2_grpc import AdaptersServicer, add_AdaptersServicer_to_server
from cleave.v1.cluster_pb2 import Adapter

AddServicers = Callable[[grpc.aio.Server], None]


class AdapterService(AdaptersServicer):
    def __init__(self, pool: AdapterPool, wake: Callable[[], None]) -> None:
        """`wake` is the engine thread's."""
        self._pool, pool.wake = pool, wake
        self._turn = asyncio.Semaphore(2)  # each holds a whole adapter in memory

    def beside(self, add: AddServicers) -> AddServicers:
        def add_both(server: grpc.aio.Server) -> None:
            add(server)
            add_AdaptersServicer_to_server(self, server)

        return add_both

    async def Describe(self, request: Adapter, context: Context) -> AdapterFacts:
        async with self._call(context):
            adapter, files = await asyncio.to_thread(open_adapter, self._pool.settings, request.source)
        return AdapterFacts(adapter=adapter, base_model=files.config.base_model_name_or_path)

    async def Check(self, request: Adapter, context: Context) -> Adapter:
        async with self._call(context):
            await asyncio.to_thread(self._pool.read, request)
        return request

    @asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[None]:
        async with reporting(context), self._turn:
            try:
                yield
            except (StartupError, AdapterLost) as error:
                raise InvalidRequest(error.message, param="lora_path") from None
