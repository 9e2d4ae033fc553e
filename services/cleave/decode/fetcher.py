"""Runs the engine's fetches as tasks on the event loop."""

import asyncio
from collections.abc import Callable
from functools import partial

from cleave.engine.base import contain
from cleave.engine.streams import Fetch
from cleave.errors import CleaveError, PeerUnavailable
from cleave.kv.receiver import Receiver
from cleave.v1.prefill_pb2 import Prefilled


class LoopFetcher:
    """`begin` and `abort` are for the engine's thread. `report` is called on the loop, once for each fetch."""

    def __init__(self, receiver: Receiver, report: Callable[[Fetch, Prefilled | CleaveError], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._receiver = receiver
        self._report = report
        self._tasks: dict[Fetch, asyncio.Task[Prefilled]] = {}

    def begin(self, fetch: Fetch) -> None:
        self._loop.call_soon_threadsafe(self._begin, fetch)

    def abort(self, fetch: Fetch) -> None:
        self._loop.call_soon_threadsafe(self._abort, fetch)

    async def close(self) -> None:
        await asyncio.sleep(0)  # for what the engine's thread asked last
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _begin(self, fetch: Fetch) -> None:
        self._tasks[fetch] = asyncio.create_task(self._receiver.fetch(fetch.peer, fetch.request, fetch.blocks))
        self._tasks[fetch].add_done_callback(partial(self._end, fetch))

    def _abort(self, fetch: Fetch) -> None:
        if task := self._tasks.get(fetch):
            task.cancel()

    def _end(self, fetch: Fetch, task: asyncio.Task[Prefilled]) -> None:
        del self._tasks[fetch]
        result: Prefilled | CleaveError
        try:
            result = task.result()
        except asyncio.CancelledError:
            # Also what gRPC raises when the peer's channel is closed under a call.
            result = PeerUnavailable(f"The call to {fetch.peer.id} was given up.", member=fetch.peer.id)
        except Exception as error:
            result = contain(error)
        self._report(fetch, result)
