"""Turns the bytes that the middleware took in into a route's body and its typed request."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request

from cleave.gateway.http.decoding import decode_json
from cleave.gateway.pacing import BULKY, give_way
from cleave.protocol import limits
from cleave.protocol.bodies.base import Body
from cleave.protocol.bodies.prompts import PromptedBody
from cleave.v1 import inference_pb2 as api

Given = TypeVar("Given", bound=Body)
Prompted = TypeVar("Prompted", bound=PromptedBody)
Result = TypeVar("Result")

# Bodies past about this many bytes are worked on in a thread, so that others' streams keep flowing.
_LARGE = 1 << 16
# Bodies past this many are read one at a time: parsed, each is many times its size, and holds the GIL.
_BULK_READER = ThreadPoolExecutor(1, "read")


async def read_request(http: Request, kind: type[Prompted]) -> tuple[Prompted, api.Request]:
    def convert(body: Prompted) -> tuple[Prompted, api.Request]:
        request = body.to_request()
        limits.check_request(request)
        return body, request

    return await read_body(http, kind, convert)


async def read_body(http: Request, kind: type[Given], convert: Callable[[Given], Result]) -> Result:
    """Gives what `convert` makes of the body, on the thread that parsed it."""

    def read() -> Result:
        body = kind.parse(decode_json(data))
        http.state.spellings = body.spellings()
        give_way(len(data))
        return convert(body)

    data, http.state.body = http.state.body, b""  # a long stream should not keep its request's bytes
    return await aside(len(data), read)


async def aside(size: int, work: Callable[[], Result]) -> Result:
    """Does work on `size` bytes where it holds nobody up."""
    if size <= _LARGE:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_BULK_READER if size > BULKY else None, work)
