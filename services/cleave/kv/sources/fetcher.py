"""Runs the engine's fetches as tasks on the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from cleave.errors import PeerUnavailable
from cleave.kv.manager import PinnedBlocks
from cleave.kv.sources.base import BlockSource, Fetched, MissingKV
from cleave.kv.sources.choice import Offer, Reason

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Fetch:
    """Takes up its offers in turn, until one delivers. So a miss never waits for the engine's next step."""

    offers: list[Offer]
    missing: MissingKV
    pinned: PinnedBlocks  # enough for the largest offer
    reason: Reason  # for computing what is left
    began: float = field(default_factory=time.monotonic)
    asked: list[BlockSource] = field(default_factory=list)  # the last gave the result
    result: Fetched | Exception = field(default=Fetched(0))


class BlockFetcher:
    """`begin` and `abort` are for the engine's thread. Each fetch, aborted or not, joins `ended` with a `wake`."""

    def __init__(self, sources: list[BlockSource], block_size: int, wake: Callable[[], None]) -> None:
        self.sources = sources  # nearest first
        self.ended: SimpleQueue[Fetch] = SimpleQueue()
        self._block_size = block_size
        self._loop = asyncio.get_running_loop()
        self._wake = wake
        self._tasks: dict[Fetch, asyncio.Task[Fetched]] = {}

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
        self._tasks[fetch] = asyncio.create_task(self._run(fetch))
        self._tasks[fetch].add_done_callback(partial(self._end, fetch))

    async def _run(self, fetch: Fetch) -> Fetched:
        for source, blocks in fetch.offers:
            fetch.asked.append(source)
            began = time.monotonic()
            try:
                fetched = await source.fetch(fetch.missing, fetch.pinned._replace(blocks=fetch.pinned.blocks[:blocks]))
            except Exception as error:
                if source.computes:
                    raise
                log.warning("KV from the source %r is done without: %s", source.name, error)
                fetch.reason = "failed"
                continue
            if fetched.blocks:
                # Computing costs the same wherever it is done, so a source's rate is that of its transfers alone.
                elsewhere = (
                    fetched.prefilled.timing.queue + fetched.prefilled.timing.prefill if fetched.prefilled else 0
                )
                source.rate.record(fetched.blocks * self._block_size, max(0, time.monotonic() - began - elsewhere))
                return fetched
        return Fetched(0)

    def _end(self, fetch: Fetch, task: asyncio.Task[Fetched]) -> None:
        del self._tasks[fetch]
        try:
            fetch.result = task.result()
        except asyncio.CancelledError:
            # Also what gRPC raises when the peer's channel is closed under a call.
            if fetch.asked and fetch.asked[-1].computes and (peer := fetch.missing.prefill):
                fetch.result = PeerUnavailable(f"The call to {peer.id} was given up.", member=peer.id)
        except Exception as error:
            fetch.result = error
        self.ended.put(fetch)
        self._wake()
