"""A worker's side of the cluster's prefix index: it lists what its cache holds, and asks who holds what it lacks."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

from cleave.cluster.service import BEAT_INTERVAL, wait_at_most
from cleave.cluster.store import Store, StoreUnreachable
from cleave.kv.index import IndexWriter, probes
from cleave.kv.manager import KVCacheManager
from cleave.kv.sources.base import PrefixHolder
from cleave.kv.sources.peer import Directory
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Member

_LOOKUP_SECONDS = 0.5
_GATHERING_SECONDS = 0.02  # between two updates


class PrefixIndex(Directory):
    """`due` is called, on the engine's thread, when there is something to `publish`."""

    def __init__(
        self, store: Store, member: Member, kv: KVCacheManager, due: Callable[[], None] = lambda: None
    ) -> None:
        self.writer = IndexWriter(due)
        kv.listen(self.writer)
        self._store = store
        self._member = member
        self._reachable = True  # else no sequence waits for a lookup
        self._publishing = asyncio.Lock()
        self._lookups: set[asyncio.Task[list[PrefixHolder]]] = set()

    async def publish(self) -> None:
        """Brings the index up to date, if Redis answers and has heard all earlier updates. Else the next call may."""
        async with self._publishing:
            try:
                while heard := await self._store.update_index(self._member, self.writer.take()):
                    if not self.writer.behind:
                        break
                if not heard:
                    self.writer.restart()
                self._reachable = True
            except StoreUnreachable:
                self._reachable = False

    async def holders(self, hashes: Sequence[bytes], blocks: range) -> list[PrefixHolder]:
        if not self._reachable:
            return []
        # A task apart, since on Python 3.11 a call to Redis can swallow a cancellation.
        self._lookups.add(lookup := asyncio.create_task(self._look_up(probes(hashes, blocks))))
        lookup.add_done_callback(self._lookups.discard)
        await asyncio.wait([lookup], timeout=_LOOKUP_SECONDS)
        return lookup.result() if lookup.done() else []

    async def _look_up(self, sought: str) -> list[PrefixHolder]:
        try:
            return [PrefixHolder(*each) for each in await self._store.find_holders(self._member, sought)]
        except StoreUnreachable:
            return []


@contextlib.asynccontextmanager
async def open_index(settings: Settings, member: Member, kv: KVCacheManager) -> AsyncIterator[PrefixIndex]:
    """It publishes from the member's first heartbeat on."""
    loop, due, store = asyncio.get_running_loop(), asyncio.Event(), Store(settings)

    def wake() -> None:
        if not due.is_set():
            loop.call_soon_threadsafe(due.set)

    async def keep_publishing() -> None:
        while True:
            await wait_at_most(due, BEAT_INTERVAL)
            due.clear()
            await index.publish()
            await asyncio.sleep(_GATHERING_SECONDS)

    index = PrefixIndex(store, member, kv, wake)
    publishing = asyncio.create_task(keep_publishing())
    try:
        yield index
    finally:
        while publishing.cancel():
            await asyncio.wait([publishing], timeout=0.1)
        await store.close()
