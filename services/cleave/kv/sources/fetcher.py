"""Runs the engine's fetches as tasks on the event loop."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from cleave.errors import PeerUnavailable
from cleave.kv.manager import PinnedBlocks
from cleave.kv.sources.base import BlockSource, MissingKV
from cleave.v1.prefill_pb2 import Prefilled


@dataclass(frozen=True, eq=False)
class Fetch:
    source: BlockSource
    missing: MissingKV
    pinned: PinnedBlocks
    began: float = field(default_factory=time.monotonic)


class BlockFetcher:
    """`begin` and `abort` are for the engine's thread. `report` is called once for each fetch, aborted or not."""

    def __init__(self, sources: list[BlockSource], report: Callable[[Fetch, Prefilled | Exception], None]) -> None:
        self.sources = sources  # in the order that they are asked
        self.blocks_received = 0
        self._loop = asyncio.get_running_loop()
        self._report = report
        self._tasks: dict[Fetch, asyncio.Task[Prefilled]] = {}

    def begin(self, fetch: Fetch) -> None:
        self._loop.call_soon_threadsafe(self._begin, fetch)

    def abort(self, fetch: Fetch) -> None:
        self._loop.call_soon_threadsafe(lambda: fetch in self._tasks and self._tasks[fetch].cancel())

    async def close(self) -> None:
        await asyncio.sleep(0)  # for what the engine's thread asked last
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _begin(self, fetch: Fetch) -> None:
        self._tasks[fetch] = asyncio.create_task(fetch.source.fetch(fetch.missing, fetch.pinned))
        self._tasks[fetch].add_done_callback(partial(self._end, fetch))

    def _end(self, fetch: Fetch, task: asyncio.Task[Prefilled]) -> None:
        del self._tasks[fetch]
        result: Prefilled | Exception
        try:
            result = task.result()
            self.blocks_received += len(fetch.pinned.blocks)
        except asyncio.CancelledError:
            # Also what gRPC raises when the peer's channel is closed under a call.
            member = fetch.missing.prefill.id if fetch.missing.prefill else ""
            result = PeerUnavailable(f"The call to {member} was given up.", member=member)
        except Exception as error:
            result = error
        self._report(fetch, result)
