"""A call may hear that its server has stopped before it hears that it is cancelled."""

import asyncio
import contextlib
import logging

import grpc

from cleave.gateway.access import Access
from cleave.gateway.budget import Budget
from cleave.gateway.grpc_calls import SERVICE, Calls
from cleave.settings import Settings
from cleave.v1 import inference_pb2 as api

PATH = f"/{SERVICE.full_name}/Generate"


async def test_a_reply_that_outlasts_its_server_is_no_fault(caplog):
    calls = Calls(settings := Settings(), Access(settings), Budget(settings, 1))
    stopped, served = asyncio.Event(), asyncio.Event()

    async def answer(request, call):
        yield api.GenerateResponse()
        with contextlib.suppress(asyncio.CancelledError):
            await stopped.wait()
        await stopped.wait()
        yield api.GenerateResponse()

    async def serve(requests, context):
        try:
            await calls.serve(PATH, {}, answer, requests, context)
        finally:
            served.set()

    methods = {"Generate": grpc.stream_stream_rpc_method_handler(serve)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE.full_name, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    caplog.set_level(logging.INFO)
    async with asyncio.timeout(60), grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_stream(PATH)(b"")
        await call.read()
        await server.stop(None)
        stopped.set()
        await served.wait()
    assert "CANCELLED" in caplog.text and "Traceback" not in caplog.text
