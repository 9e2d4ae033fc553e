"""Shares the preprocessor's threads, so that a request waits only for its own caller's requests of the same sort."""

import asyncio
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from cleave.preprocessor.conversation import media_parts
from cleave.v1.inference_pb2 import Request

Result = TypeVar("Result")

_SIZES = (1 << 12, 1 << 16, 1 << 20)  # in bytes, between one sort and the next
# Threads for one lane. More would only queue for the GIL, ahead of the event loop; but media wait for the network.
_WIDTH = 2
_MEDIA_WIDTH = 16


class Lane(NamedTuple):
    caller: str
    size: int
    # Either can take long in a request of few bytes.
    grammar: bool = False
    media: bool = False


def sized_lane(caller: str, size: int) -> Lane:
    return Lane(caller, bisect(_SIZES, size))


def request_lane(caller: str, request: Request) -> Lane:
    chats = [prompt.chat for prompt in request.prompts if prompt.HasField("chat")]
    return sized_lane(caller, request.ByteSize())._replace(
        grammar=bool(request.format.WhichOneof("kind")) or any(chat.tools for chat in chats),
        media=any(map(media_parts, chats)),
    )


class Lanes:
    def __init__(self, threads: Executor) -> None:
        self._threads = threads
        self._free: WeakValueDictionary[Lane, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, lane: Lane, work: Callable[[], Result]) -> Result:
        """Work whose caller has left keeps its place in the lane for as long as it keeps its thread."""
        free = self._free.setdefault(lane, asyncio.Semaphore(_MEDIA_WIDTH if lane.media else _WIDTH))
        await free.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._threads, work)
        running.add_done_callback(lambda _: free.release())
        return await asyncio.shield(running)
